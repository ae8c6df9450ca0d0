"""Internal: the Triton families, and Triton's calling convention."""
