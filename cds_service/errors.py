class ServiceError(Exception):
    """A setting, an option or stored data is invalid. The message is one line that a user can act on."""
