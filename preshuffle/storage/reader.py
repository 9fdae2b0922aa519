"""The part that all remote files share when they are read."""

import abc
import errno
import io
import os
from typing import Any


class Reader(io.RawIOBase):
    """A seekable file made of `size` and `take`. Seeking alone makes no request."""

    def __init__(self) -> None:
        self.position = 0

    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def take(self, most: int) -> memoryview | bytes:
        """Returns up to `most` bytes from `position`, and none only at the end of the file."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self.size() if whence == os.SEEK_END else self.position
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self.position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self.take(len(buffer)) if len(buffer) else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
