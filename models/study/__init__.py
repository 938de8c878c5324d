"""The small-cohort analysis of doi:10.3390/math11204388, for any table with a binary outcome."""
