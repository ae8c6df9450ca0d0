"""The `cuda_sm90_paged` family."""
