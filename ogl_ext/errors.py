"""The error that commands report as bad input: one message, no traceback, exit status 2."""


class InputError(ValueError):
    """Bad input from the user. The message names the file or flag, the cause and the remedy."""
