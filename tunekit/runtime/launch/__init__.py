"""Running a variant, on a GPU or in Triton's interpreter."""
