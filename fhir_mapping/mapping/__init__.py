"""FHIR resources to timelines: one reader per resource type, with identity, versions and references."""
