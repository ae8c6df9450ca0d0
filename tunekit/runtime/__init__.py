"""Launching kernels on torch tensors, and choosing what serves a call."""
