"""Internal: the folder that `tunekit run` puts on PYTHONPATH."""
