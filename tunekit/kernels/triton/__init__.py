"""The Triton families, and Triton's calling convention."""
