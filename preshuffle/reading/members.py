"""Tells the data from the other members of an archive, as `sorting` does for a folder.

Members come one by one. So where a later one shows that an earlier one was no data, it is too late
to pass that over, and the archive is refused.
"""

import re

from preshuffle.messages import error_at, quoted
from preshuffle.reading import folders, names
from preshuffle.reading.settings import ReadSettings

_SAVED_TABLE = re.compile(r"(.*)data-\d+-(of-\d+)\.arrow")


class MemberSorter:
    def __init__(self, archive: str, read: ReadSettings) -> None:
        self._archive, self._read = archive, read
        self._tables: set[str] = set()
        # Of the members that were read: one for each folder that may prove to be a side folder,
        # and the first that is, or is not, an Arrow file.
        self._doubtful: dict[str, str] = {}
        self._by_arrow: dict[bool, str] = {}
        self._saves: dict[str, str] = {}

    def may_be_data(self, path: str) -> bool:
        root = f"{self._archive}/"
        hidden = any(map(folders.is_hidden, path.split("/")))
        if hidden or folders.excluded_by(self._read.exclude, root, path):
            return False
        folders.refuse_log(root, path)
        if table := folders.table_folders([path]) - self._tables:
            self._tables |= table
            for earlier in self._doubtful.values():
                if folders.in_side_folder(earlier, table):
                    self._refuse(f"{quoted(earlier)} is in a side folder of a table", "that folder")
        if names.is_companion(path) or folders.in_side_folder(path, self._tables):
            return False
        if kind := names.input_format(path, self._read):
            self._note(path, kind)
        return True

    def _note(self, path: str, kind: str) -> None:
        if (end := f"/{path}".rfind("/_", 0, path.rfind("/") + 1)) >= 0:
            self._doubtful.setdefault(path[:end], path)
        self._by_arrow.setdefault(kind == "arrow", path)
        if len(self._by_arrow) > 1:
            arrow, other = quoted(self._by_arrow[True]), quoted(self._by_arrow[False])
            self._refuse(f"{arrow} may be a copy of {other} and its like", "one kind")
        if (saved := _SAVED_TABLE.fullmatch(path)) and saved[2] != self._saves.setdefault(
            *saved.groups()
        ):
            self._refuse(f"{quoted(path)} is in a table that was saved twice", "the older files")

    def _refuse(self, problem: str, what: str) -> None:
        raise error_at(self._archive, None, f"{problem}; --exclude {what}, or unpack the archive")
