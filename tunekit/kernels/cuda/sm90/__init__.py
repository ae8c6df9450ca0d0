"""The `cuda_sm90` family, for Hopper."""
