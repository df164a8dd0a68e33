"""The error for causes that the user can mend."""


class ConfigError(ValueError):
    """Bad settings or a bad checkpoint. The message names the cause and the way out, and is shown with no traceback."""


class UnrecoverableError(ConfigError):
    """One that no restart of the workers would mend."""
