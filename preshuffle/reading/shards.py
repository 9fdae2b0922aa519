"""Decides which files are the shards of a build."""

import collections
import glob
import os
import re
from collections.abc import Sequence

import msgspec

from preshuffle import storage
from preshuffle.errors import UsageError
from preshuffle.messages import error_at, listed, printable
from preshuffle.reading import folders, names, pairs
from preshuffle.reading.listing import FoundFile
from preshuffle.reading.own_files import find_own_files
from preshuffle.reading.settings import InputSettings, ReadSettings, parse_file_numbers
from preshuffle.reading.sorting import Sorter


class Shard(msgspec.Struct, frozen=True):
    """One input file.

    `name` is its path from the inputs' common folder, unique in a build. `version` is its
    time or tag. `source` is the NAME of an input given as NAME=path.
    """

    url: str
    name: str
    size: int
    version: str
    source: str = ""

    @property
    def version_proves_content(self) -> bool:
        return bool(self.version) and storage.versions_prove_content(self.url)

    @property
    def listed(self) -> storage.Entry | None:
        return storage.Entry(self.size, self.version) if self.version else None


class Listing(msgspec.Struct, frozen=True):
    """The shards, sorted by URL, and the names of the files beside them that are not read."""

    shards: list[Shard]
    passed_over: list[str]
    warnings: list[str] = []


def find_shards(
    settings: InputSettings, read: ReadSettings, *, exclude: Sequence[str] = ()
) -> Listing:
    """Lists the inputs. Each must hold a shard; nothing under `exclude` is one."""
    if not settings.input:
        raise UsageError("no input; set --input to a file, folder, glob or URL")
    numbers = parse_file_numbers(settings.file_numbers) if settings.file_numbers else None
    chosen: dict[str, tuple[FoundFile, str]] = {}
    sorter = Sorter(read)
    for given in settings.input:
        source, path = split_source(given)
        data = sorter.data_among(path, *_list(path, numbers, tuple(exclude), read))
        for file in data if numbers is None else _numbered(path, data, numbers):
            if file.fault:
                raise error_at(file.url, None, file.fault)
            first, first_source = chosen.setdefault(file.identity, (file, source))
            if first_source != source:
                raise UsageError(
                    f"{printable(storage.shown(file.url))} is in two sources, "
                    f"{listed([first_source, source])}; give it to one --input"
                )
            if file.url < first.url:
                chosen[file.identity] = file, source
    files = sorted(chosen.values())
    urls = [file.url for file, _ in files]
    root = folders.common_folder(urls)
    shards = [
        Shard(file.url, name, file.size, file.version, source)
        for (file, source), name in zip(files, _unique_names(urls, root), strict=True)
    ]
    passed_over = [_name(url, root) for url in sorted(sorter.others.difference(urls))]
    return Listing(shards, passed_over, list(sorter.warnings(urls)))


def split_source(given: str) -> tuple[str, str]:
    """Splits NAME=path. What exists on disk, such as lang=en/ or lang=*/, is only a path."""
    match = re.fullmatch(r"([\w.+-]+)=(.*)", given, re.DOTALL)
    if match and (
        not storage.is_local(given)
        or not (os.path.lexists(given) or next(glob.iglob(given, recursive=True), None))
    ):
        source, path = match[1], match[2]
    else:
        source, path = "", given
    if not path:
        raise UsageError(f"--input takes a file, folder, glob or URL, not {given!r}")
    return source, path


def _list(
    path: str, numbers: list[int] | None, exclude: tuple[str, ...], read: ReadSettings
) -> tuple[list[FoundFile], set[str]]:
    """Returns the files, and the URLs of those that were made from a dataset."""
    paths = [path]
    if numbers and storage.is_web(path) and not names.known_format(path, ReadSettings()):
        paths = [storage.join(path, f"{number:02d}.jsonl.zst") for number in numbers]
    try:
        files = [file for each in paths for file in pairs.list_with_partners(each, exclude, read)]
        of_datasets, derived = find_own_files(path, files)
        return [file for file in files if file.url not in of_datasets], derived
    except (OSError, ImportError, ValueError) as error:
        problem = f"cannot be listed ({error}); check --input"
        raise error_at(storage.shown(path), None, problem) from error


def _numbered(path: str, files: list[FoundFile], numbers: list[int]) -> list[FoundFile]:
    by_number = collections.defaultdict(list)
    for file in files:
        by_number[names.number(file.url)].append(file)
    for number in numbers:
        if number not in by_number:
            found = listed((names.base_name(file.url) for file in files), 4)
            problem = f"no shard numbered {number} (found {found}); check --file-numbers"
            raise error_at(storage.shown(path), None, problem)
    return [file for number in numbers for file in by_number[number]]


def _name(url: str, root: str) -> str:
    return printable(storage.shown(url).removeprefix(root))


def _unique_names(urls: list[str], root: str) -> list[str]:
    """URLs may differ in nothing but the query, which names leave out."""
    taken: dict[str, None] = {}
    for index, url in enumerate(urls):
        name = _name(url, root)
        while name in taken:
            name += f"#{index}"
        taken[name] = None
    return list(taken)
