"""The compiler's exceptions."""


class HcclError(ValueError):
    """The input cannot be used. The message names the cause, and is fit to show to a user."""
