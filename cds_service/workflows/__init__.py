"""The operations that both the command line and the Python API call."""
