"""Warehouse tables in, FHIR NDJSON out."""
