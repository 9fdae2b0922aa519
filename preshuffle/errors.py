"""The errors a user is meant to read. Each message gives the place, the value and the remedy."""

import contextlib
import errno
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor


class PreshuffleError(Exception):
    """Base of every error that the command prints without a traceback."""

    exit_status = 1


class DataError(PreshuffleError):
    """Bad input, a damaged file or a failed check."""


class DataErrors(DataError):
    """Several problems, with a line for each. Any other error is one line."""

    def __init__(self, lines: Iterable[str] | str) -> None:
        self.lines = lines.split("\n") if isinstance(lines, str) else list(lines)
        super().__init__("\n".join(self.lines))


class UsageError(PreshuffleError):
    """Settings that cannot work, whatever the data."""

    exit_status = 2


@contextlib.contextmanager
def plain_errors(settings: object = None) -> Iterator[None]:
    """Turns the machine's failures into a DataError, whose message survives any runner.

    It advises only the flags that the command's `settings` have.
    """
    fewer = ", with fewer --workers if it recurs" * hasattr(settings, "workers")
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        elsewhere = " or set --work-dir" * hasattr(settings, "work_dir")
        remedy = f"; free some space{elsewhere}, then run again" if full else ""
        raise DataError(f"{place}{error.strerror or error}{remedy}") from error
    except MemoryError as error:
        raise DataError(f"out of memory; run again{fewer}") from error
    except BrokenExecutor as error:
        problem = "a worker process was killed, perhaps for lack of memory"
        raise DataError(f"{problem}; run again{fewer}") from error
