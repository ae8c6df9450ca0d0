"""Internal: the backward family for Hopper."""
