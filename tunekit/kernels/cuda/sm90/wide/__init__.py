"""The `cuda_sm90_wide` family."""
