"""Validate a model pack and write its report."""
