"""Internal: whether a variant computes the right result."""
