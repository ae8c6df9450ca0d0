"""Timing variants and their peers."""
