"""Internal: the `cuda_sm90` family, for Hopper."""
