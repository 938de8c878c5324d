"""The SMART app: launch, sessions and the patient page."""
