"""Checking, timing and searching variants."""
