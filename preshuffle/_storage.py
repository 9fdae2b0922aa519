"""Files by URL: local paths and object stores behind one small interface.

A file written here appears whole or not at all.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from typing import IO, Any, cast

import fsspec

Bytes = bytes | bytearray | memoryview


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def absolute(url: str) -> str:
    """Returns the one spelling of `url` that means the same in every process."""
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    return url.rstrip("/")


def join(url: str, *names: str) -> str:
    return "/".join([url.rstrip("/"), *names])


def filesystem(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system that serves `url`, and the path within it."""
    if is_local(url):
        return fsspec.filesystem("file"), absolute(url)
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, use_listings_cache=False))


def open_read(url: str) -> IO[bytes]:
    """Opens `url` for streaming reads."""
    if is_local(url):
        return open(absolute(url), "rb")
    fs, path = filesystem(url)
    return cast(IO[bytes], fs.open(path, "rb"))


def read(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """Returns the file's bytes, or those from `start` up to `end`."""
    fs, path = filesystem(url)
    return cast(bytes, fs.cat_file(path, start=start, end=end))


@contextlib.contextmanager
def open_write(url: str) -> Iterator[IO[bytes]]:
    """Opens `url` for streaming writes. It appears when the block ends without an error."""
    fs, path = filesystem(url)
    if not is_local(url):
        upload = fs.open(path, "wb")
        try:
            yield upload
        except BaseException:
            upload.discard()
            upload.closed = True
            raise
        upload.close()
        return
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
    try:
        with naming_errors(path), open(partial, "wb") as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
        raise


@contextlib.contextmanager
def naming_errors(path: str) -> Iterator[None]:
    """Adds `path` to a failed write, such as a full disk, which Python reports without one."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = path
        raise


def write(url: str, *pieces: Bytes) -> None:
    with open_write(url) as file:
        for piece in pieces:
            file.write(piece)


def exists(url: str) -> bool:
    fs, path = filesystem(url)
    return bool(fs.exists(path))


def sizes(url: str) -> dict[str, int]:
    """Returns the size of each file at any depth under `url`, by its name relative to `url`."""
    fs, path = filesystem(url)
    prefix = path.rstrip("/") + "/"
    return {
        name.removeprefix(prefix): info["size"]
        for name, info in fs.find(path, detail=True).items()
        if name.startswith(prefix) and not name.endswith("/")
    }


def move(source: str, target: str) -> None:
    """Moves a file within one file system, replacing `target`."""
    fs, source_path = filesystem(source)
    _, target_path = filesystem(target)
    if is_local(source):
        os.makedirs(os.path.dirname(target_path), exist_ok=True)
        os.replace(source_path, target_path)
    else:
        fs.cp_file(source_path, target_path)
        fs.rm_file(source_path)


def remove(url: str) -> None:
    """Removes a file, if it is there."""
    fs, path = filesystem(url)
    with contextlib.suppress(FileNotFoundError):
        fs.rm_file(path)


def remove_tree(url: str) -> None:
    """Removes a folder and all in it, if it is there."""
    if is_local(url):
        shutil.rmtree(absolute(url), ignore_errors=True)
        return
    for name in sizes(url):
        remove(join(url, name))


def size(url: str) -> int:
    fs, path = filesystem(url)
    return int(fs.size(path))


def create(url: str, data: bytes) -> None:
    """Writes a small file unless it exists, which raises FileExistsError."""
    if exists(url):
        raise FileExistsError(url)
    write(url, data)
