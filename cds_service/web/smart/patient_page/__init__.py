"""The patient page of the SMART app."""
