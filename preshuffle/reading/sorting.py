"""Tells the data from the other files that an input holds."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator

import msgspec

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.signatures import is_tar, refuse_foreign
from preshuffle.messages import error_at, listed, quoted
from preshuffle.reading import folders, names, pairs, streams
from preshuffle.reading.listing import FoundFile
from preshuffle.reading.settings import ReadSettings

_CONTAINERS = ("tar", "arrow")


class Sorter:
    """Goes through the inputs one by one. `others` has the URLs of all that was not data."""

    def __init__(self, read: ReadSettings) -> None:
        self.others: set[str] = set()
        self._read = read
        self._unmatched = dict.fromkeys(read.exclude)
        self._beside_shards: set[str] = set()
        self._beside_text: set[str] = set()

    def data_among(self, given: str, files: list[FoundFile], derived: set[str]) -> list[FoundFile]:
        """Takes the files that `given` stands for, and the URLs of those made from a dataset."""
        place = storage.shown(given)
        if not files:
            raise error_at(place, None, "no such file, or none outside the output; check --input")
        candidates = self._by_path(given, [file for file in files if file.url not in derived])
        data = self._by_name(candidates)
        if not data:
            found = listed(sorted(names.base_name(file.url) for file in files), 4)
            remedy = "set --input-format, or name a file with --input"
            if self._read.exclude and not candidates:
                remedy = "check --exclude"
            raise error_at(place, None, f"no data files (found {found}); {remedy}")
        self.others |= {file.url for file in files}.difference(file.url for file in data)
        return data

    def warnings(self, shards: list[str]) -> Iterator[str]:
        if unread := sorted(self._beside_shards.difference(shards)):
            yield (
                f"{listed(map(names.base_name, unread), 4)}: not read, since an archive or Arrow "
                "file beside other shards is often a copy of them; give them their own --input"
            )
        if read := sorted(self._beside_text.intersection(shards)):
            yield (
                f"{listed(map(names.base_name, read), 4)}: read as well as the text in the same "
                "--input; if the tokens were made from that text, add --exclude '*.bin'"
            )
        if not any(names.known_format(url, ReadSettings()) in ("tar", None) for url in shards):
            yield from (f"--exclude {quoted(glob)} matches no file" for glob in self._unmatched)

    def _by_path(self, given: str, files: list[FoundFile]) -> list[FoundFile]:
        """Leaves out what is excluded or in a side folder, and refuses a table that has a log."""
        given, urls = storage.shown(storage.absolute(given)), [storage.shown(f.url) for f in files]
        root = folders.common_folder([given.rstrip("/") + "/", *urls])
        paths = [url.removeprefix(root) for url in urls]
        tables, kept = folders.table_folders(paths), []
        for file, path in zip(files, paths, strict=True):
            if not self._is_excluded(root, path):
                folders.refuse_log(root, path)
                kept += [] if folders.in_side_folder(path, tables) else [file]
        # A glob finds the table's files, and not its log.
        if root != given.rstrip("/") + "/" and not any(file.named for file in files):
            for log in ("_delta_log", "_spark_metadata", ".hoodie"):
                if storage.exists(root + log) and not self._is_excluded(root, log):
                    raise folders.logged_table(root, log)
        return kept

    def _is_excluded(self, root: str, path: str) -> bool:
        for glob in (globs := folders.excluded_by(self._read.exclude, root, path)):
            self._unmatched.pop(glob, None)
        return bool(globs)

    def _by_name(self, files: list[FoundFile]) -> list[FoundFile]:
        tokenized, files = pairs.take_pairs(files, self._read)
        data, containers, unknown = list(tokenized), [], []
        saved_files = functools.cache(_saved_files)
        for file in files:
            kind = names.known_format(file.url, self._read)
            if file.named and kind is None and not _is_archive(file):
                raise names.no_format(storage.shown(file.url))
            if file.named:
                data.append(file)
            elif names.is_companion(file.url) or (
                kind == "arrow" and not _is_current(file.url, saved_files)
            ):
                continue
            elif kind is None:
                unknown.append(file)
            elif kind in _CONTAINERS and self._read.input_format == "auto":
                containers.append(file)
            else:
                data.append(file)
        if len(data) > len(tokenized):
            self._beside_text.update(file.url for file in tokenized)
        if data:
            self._beside_shards.update(file.url for file in containers)
        if not (data := data or containers):
            return _archives_among(unknown)
        if sum(file.size for file in unknown) > sum(file.size for file in data):
            with contextlib.suppress(DataError, OSError):
                self._beside_shards.update(file.url for file in _archives_among(unknown))
        return data


def _is_current(url: str, saved_files: Callable[[str], set[str] | None]) -> bool:
    """`save_to_disk` leaves the files of an earlier save, and its state.json names the latest."""
    folder, _, name = url.rpartition("/")
    if not re.fullmatch(r"data-\d+-of-\d+\.arrow", name):
        return True
    return (current := saved_files(folder)) is None or name in current


def _saved_files(folder: str) -> set[str] | None:
    try:
        state = msgspec.json.decode(storage.read(f"{folder}/state.json"))
        return {file["filename"] for file in state["_data_files"]}
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError):
        problem = "does not say which Arrow files count; fetch it again, or name them with --input"
        raise error_at(f"{folder}/state.json", None, problem) from None


def _archives_among(files: list[FoundFile]) -> list[FoundFile]:
    """Takes files whose names give no format. OpenWebText's archives are named like 01_data.xz."""
    largest = max(files, key=lambda file: file.size, default=None)
    if largest is None or not _is_archive(largest):
        return []
    return [f for f in files if os.path.splitext(f.url)[1] == os.path.splitext(largest.url)[1]]


def _is_archive(file: FoundFile) -> bool:
    """Looks into a file whose name gives no format. Refuses what no format could read."""
    if file.fault:
        return False
    with storage.open_read(file.url) as stored:
        name = storage.shown(file.url)
        head, _ = streams.peek(streams.decompress(streams.StoredBytes().read(stored), name, None))
    if not is_tar(head):
        refuse_foreign(head, name, "text")
    return is_tar(head)
