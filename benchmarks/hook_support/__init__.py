"""The servers and requests that the hook and load benchmarks share."""
