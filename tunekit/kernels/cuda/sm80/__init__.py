"""The `cuda_sm80` family, for Ampere and later."""
