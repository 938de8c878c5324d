"""The outreach list: a clinic's patients ranked by DKA risk."""
