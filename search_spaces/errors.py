"""The error for a space that cannot be searched."""


class SpaceError(ValueError):
    """A bad range, condition or constraint. The message names the key, the value and the way out."""
