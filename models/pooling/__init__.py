"""Combine sites through aggregate statistics, with no patient-level data and no server."""
