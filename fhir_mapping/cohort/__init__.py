"""Parallel reading of many patients from files."""
