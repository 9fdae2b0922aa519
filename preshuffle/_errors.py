"""The errors a user is meant to read. Each message gives the place, the value and the remedy."""


class PreshuffleError(Exception):
    """Base of every error that the command prints without a traceback."""

    exit_status = 1


class DataError(PreshuffleError):
    """Bad input, a damaged file or a failed check."""


class UsageError(PreshuffleError):
    """Settings that cannot work, whatever the data."""

    exit_status = 2
