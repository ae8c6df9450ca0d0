"""The families for Hopper."""
