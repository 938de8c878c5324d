"""The outreach list in the SMART app."""
