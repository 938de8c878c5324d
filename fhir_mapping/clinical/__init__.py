"""Timeline, PatientSnapshot and the clinical rules. Nothing here depends on FHIR."""
