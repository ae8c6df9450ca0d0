"""The `cuda_sm80_decode` family."""
