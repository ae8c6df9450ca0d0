"""The folder that `tunekit run` puts on PYTHONPATH."""
