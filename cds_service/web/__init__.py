"""The HTTP service: CDS Hooks, the SMART app and the worklist."""
