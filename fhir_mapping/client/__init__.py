"""FHIR REST client: HTTP, authorization, search and paging."""
