"""The members of a tar archive, as streams. Nothing is ever unpacked to a path."""

import contextlib
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Self

from preshuffle.messages import error_at
from preshuffle.reading.streams import take

_STEP_SIZE = 1 << 16
_LONGEST_NAME = 4096
_LARGEST_HEADER = 1 << 20
_EXTENDED = (b"L", b"K", b"x", b"g", b"X")


class Member(NamedTuple):
    """A file, whose `steps` hold only until the next member. A link or a device has none."""

    path: str
    steps: Iterator[bytes] | None


class _Header(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, without a word."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # Zeros end an archive, and `cat` may have put another behind them.
            kind = type(error).__name__
            archive.has_ended |= kind == "EOFHeaderError"
            if archive.has_ended and kind in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from None
        archive.has_ended = False
        return header

    def _proc_member(self, archive: Any) -> Any:
        # The library reads an extended header whole, and goes backwards for a negative size.
        if self.size < 0 or (self.type in _EXTENDED and self.size > _LARGEST_HEADER):
            raise tarfile.ReadError(f"a header states {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Archive(tarfile.TarFile):
    tarinfo = _Header
    ignore_zeros = True
    has_ended = False


class _Steps:
    """Steps as a file that can only be read on."""

    def __init__(self, steps: Iterator[bytes]) -> None:
        self._steps, self._held, self._start, self._position = steps, b"", 0, 0

    def read(self, size: int) -> bytes:
        if (lacking := size - (len(self._held) - self._start)) > 0:
            self._held, self._start = self._held[self._start :] + take(self._steps, lacking), 0
        data = self._held[self._start : self._start + size]
        self._start, self._position = self._start + len(data), self._position + len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a header points backwards")
        while self._position < position:
            if not self.read(min(position - self._position, _STEP_SIZE)):
                raise tarfile.ReadError("unexpected end of data")

    def seekable(self) -> bool:
        return False


def members(steps: Iterator[bytes], name: str) -> Iterator[Member]:
    """Yields all but the folders, in the archive's order. A cut or damaged archive is an error."""
    source: Any = _Steps(steps)
    with _on_damage(name):
        archive: Any = _Archive(fileobj=source, encoding="utf-8")
        while header := archive.next():
            archive.members.clear()
            if len(header.name) > _LONGEST_NAME:
                raise tarfile.ReadError(f"a name has {len(header.name):,} characters")
            if not header.isdir():
                content = _read(archive.extractfile(header), name) if header.isfile() else None
                yield Member(posixpath.normpath(header.name).lstrip("/"), content)


def _read(file: IO[bytes], name: str) -> Iterator[bytes]:
    with _on_damage(name):
        while data := file.read(_STEP_SIZE):
            yield data


@contextlib.contextmanager
def _on_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        problem = f"the tar archive is truncated or corrupt ({error}); fetch the file again"
        raise error_at(name, None, problem) from None
