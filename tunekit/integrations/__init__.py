"""tunekit inside other libraries and unmodified models."""
