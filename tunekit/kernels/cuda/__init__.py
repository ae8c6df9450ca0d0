"""Internal: the CUDA families, and what they share."""
