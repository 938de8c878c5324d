"""Fit a model pack to a cohort. Requires the 'train' extra."""
