"""Internal: running a variant, on a GPU or in Triton's interpreter."""
