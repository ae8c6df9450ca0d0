"""Kernel families, and the way from a template to a cubin. Needs no GPU and no torch."""
