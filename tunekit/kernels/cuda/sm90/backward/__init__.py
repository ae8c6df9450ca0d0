"""The `cuda_sm90_backward` family."""
