"""PatientSnapshot to Assessment: risk, drivers and data quality."""
