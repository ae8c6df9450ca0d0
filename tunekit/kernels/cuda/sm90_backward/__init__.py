"""The backward family for Hopper."""
