"""The CDS Hooks protocol, and the cards."""
