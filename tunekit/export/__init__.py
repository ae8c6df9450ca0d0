"""Internal: kernels for use without Python."""
