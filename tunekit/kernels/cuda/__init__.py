"""The CUDA families, and what they share."""
