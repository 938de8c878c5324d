"""Cohort export from a FHIR server, by Bulk Data or patient by patient."""
