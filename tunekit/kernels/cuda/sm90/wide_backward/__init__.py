"""The `cuda_sm90_wide_backward` family."""
