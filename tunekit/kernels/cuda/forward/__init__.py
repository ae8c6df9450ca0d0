"""What the forward CUDA families share."""
