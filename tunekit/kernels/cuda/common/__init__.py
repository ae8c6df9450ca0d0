"""What all CUDA families share."""
