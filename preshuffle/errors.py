"""The errors a user is meant to read. Each message gives the place, the value and the remedy."""

import contextlib
import errno
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor


class PreshuffleError(Exception):
    """Base of every error that the command prints without a traceback."""

    exit_status = 1


class DataError(PreshuffleError):
    """Bad input, a damaged file or a failed check."""


class UsageError(PreshuffleError):
    """Settings that cannot work, whatever the data."""

    exit_status = 2


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns the machine's failures into a DataError, whose message survives any runner."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "; free some space or set --work-dir, then run again to resume" if full else ""
        raise DataError(f"{place}{error.strerror or error}{remedy}") from error
    except MemoryError as error:
        raise DataError("out of memory; run again with fewer --workers") from error
    except BrokenExecutor as error:
        raise DataError(
            "a worker process was killed, perhaps for lack of memory; run again to resume, with "
            "fewer --workers if it recurs"
        ) from error
