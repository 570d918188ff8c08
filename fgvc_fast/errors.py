"""The one exception that means "mend your input", as opposed to a fault in this package."""


class InputError(ValueError):
    """A file, row or option that cannot be used. The message names it and says what to do."""


class DivergedError(InputError):
    """Training met a loss that is not finite."""
