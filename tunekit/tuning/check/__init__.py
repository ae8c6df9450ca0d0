"""Whether a variant computes the right result."""
