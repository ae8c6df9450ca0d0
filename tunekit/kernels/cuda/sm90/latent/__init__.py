"""The `cuda_sm90_latent` family."""
