"""Kernels for use without Python."""
