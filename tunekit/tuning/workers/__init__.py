"""The processes and machines that compile, check and time."""
