"""The settings file and its resolution against a model pack."""
