"""Lists the files that one path, glob or URL stands for."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from preshuffle import _storage
from preshuffle._reading import names
from preshuffle._reading.messages import error_at

_GLOB = re.compile(r"[*?\[]")
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "Content-MD5", "Digest"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "updated", "created"),
)


class File(NamedTuple):
    """A file that was found."""

    url: str
    identity: str  # The same for all links to one file.
    size: int
    version: str
    named: bool = False  # Given by its own name, not found in a folder or by a glob.
    fault: str = ""  # Why it cannot be read, which matters only if it is data.


def list_files(given: str, exclude: tuple[str, ...]) -> list[File]:
    """Returns the files at or under `given`, but no hidden ones and none under `exclude`."""
    folders = [_storage.absolute(url) for url in exclude]
    if _storage.is_local(given):
        real = tuple(os.path.realpath(url) + "/" for url in folders if _storage.is_local(url))
        return list(_local(_storage.absolute(given), real))
    files = _web(given) if names.is_web(given) else _store(given.rstrip("/"))
    prefixes = tuple(url + "/" for url in folders)
    return [file for file in files if not file.url.startswith(prefixes)]


def _local(path: str, exclude: tuple[str, ...]) -> Iterator[File]:
    named = os.path.lexists(path)
    seen: set[str] = set()
    for match in [path] if named else _local_glob(path):
        real = os.path.realpath(match)
        if os.path.isdir(real):
            yield from _walk(match, real, exclude, seen)
        elif not real.startswith(exclude):
            yield _local_file(match, real, named)


def _local_glob(pattern: str) -> list[str]:
    # The folders that exist are meant literally, whatever brackets their names have.
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    matches = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return sorted(os.path.join(root, match) for match in matches)


def _walk(folder: str, real: str, exclude: tuple[str, ...], seen: set[str]) -> Iterator[File]:
    if real in seen or (real + "/").startswith(exclude):
        return
    seen.add(real)
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
            continue
        target = os.path.realpath(entry) if entry.is_symlink() else f"{real}/{entry.name}"
        if entry.is_dir():
            yield from _walk(entry.path, target, exclude, seen)
        elif not target.startswith(exclude):
            yield _local_file(entry.path, target, named=False)


def _local_file(path: str, real: str, named: bool) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        return File(path, real, 0, "", named, f"cannot be read ({error.strerror}); mend the link")
    fault = "" if stat.S_ISREG(status.st_mode) else "not a regular file; save its content in one"
    return File(path, real, status.st_size, str(status.st_mtime_ns), named, fault)


def _remote_file(url: str, info: dict[str, Any], named: bool) -> File:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return File(url, url, int(info.get("size") or 0), version, named)


def _web(url: str) -> Iterator[File]:
    fs, _ = _storage.filesystem(url)
    plain = names.without_query(url)
    if plain.endswith("/") or "*" in plain:
        raise error_at(
            plain, None, "a web server cannot be listed; name each file or set --file-numbers"
        )
    try:
        info = fs.info(url)
    except FileNotFoundError as error:
        # fsspec says this of every failure.
        status = getattr(error.__cause__, "status", None)
        cause = f"HTTP status {status}" if status else "no answer"
        raise error_at(plain, None, f"cannot be fetched ({cause}); check the URL") from None
    yield _remote_file(url, info, named=True)


def _store(url: str) -> Iterator[File]:
    fs, path = _storage.filesystem(url)
    path = path.rstrip("/")
    root, pattern = path, None
    if fs.exists(path):
        if (info := fs.info(path))["type"] == "file":
            yield _remote_file(url, info, named=True)
            return
    elif magic := _GLOB.search(path):
        root = path[: magic.start()].rpartition("/")[0]
        pattern = path[len(root) + 1 :]
    else:
        return
    # The user's spelling of the root is kept: a file system's own may lack the host.
    base = url.removesuffix(f"/{pattern}") if pattern else url
    matches = re.compile(glob_translate(pattern)).match if pattern else None
    for found, info in fs.find(root, detail=True).items():
        name = found.removeprefix(root + "/")
        parts = name.split("/")
        if name == found or any(not part or part.startswith(".") for part in parts):
            continue
        # A glob that matches a folder matches what is in it.
        if matches is None or any(matches("/".join(parts[: n + 1])) for n in range(len(parts))):
            yield _remote_file(f"{base}/{name}", info, named=False)
