"""Files on this machine."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO

from preshuffle.storage.store import Entry, Store
from preshuffle.storage.urls import absolute


@contextlib.contextmanager
def naming_errors(path: str) -> Iterator[None]:
    """Adds `path` to a failed write, such as a full disk, which Python reports without one."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = path
        raise


class Disk(Store):
    writable = True

    def open_read(self, url: str) -> IO[bytes]:
        return open(absolute(url), "rb")

    def stat(self, url: str) -> Entry:
        status = os.stat(absolute(url))
        return Entry(status.st_size, str(status.st_mtime_ns))

    def entries(self, url: str) -> dict[str, Entry]:
        root = os.path.join(absolute(url), "")
        found = {}
        for folder, _, names in os.walk(root):
            for name in names:
                path = os.path.join(folder, name)
                # Another process may be renaming its partial file.
                with contextlib.suppress(FileNotFoundError):
                    found[path.removeprefix(root)] = self.stat(path)
        return dict(sorted(found.items()))

    def exists(self, url: str) -> bool:
        return os.path.exists(absolute(url))

    def open_write(self, url: str) -> AbstractContextManager[IO[bytes]]:
        return _written_aside(absolute(url), os.replace)

    def create(self, url: str, data: bytes) -> None:
        with _written_aside(absolute(url), _rename_unless_taken) as file:
            file.write(data)

    def move(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(absolute(target)), exist_ok=True)
        os.replace(absolute(source), absolute(target))

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(absolute(url))

    def remove_tree(self, url: str) -> None:
        shutil.rmtree(absolute(url), ignore_errors=True)


@contextlib.contextmanager
def _written_aside(path: str, rename: Callable[[str, str], None]) -> Iterator[IO[bytes]]:
    folder, name = os.path.split(path)
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
    try:
        with naming_errors(path), open(partial, "wb") as file:
            yield file
        rename(partial, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
        raise


def _rename_unless_taken(partial: str, path: str) -> None:
    try:
        os.link(partial, path)
    except OSError as error:
        if isinstance(error, FileExistsError) or os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        os.replace(partial, path)  # This file system has no hard links.
    else:
        os.remove(partial)
