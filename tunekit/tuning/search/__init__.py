"""Choosing which configs to try, and which of them wins."""
