"""From users' arguments to the tensors and numbers that kernels take."""
