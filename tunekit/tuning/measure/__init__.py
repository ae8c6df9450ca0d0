"""Internal: timing variants and their peers."""
