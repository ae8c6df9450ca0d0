"""The `cuda_sm90` family."""
