"""The `cuda_sm80` family."""
