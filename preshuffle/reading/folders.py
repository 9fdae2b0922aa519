"""What the folders on a file's path say: that it is no data, or that a log decides whether it is.

Paths here start below the input that was named, so that naming such a folder reads it.
"""

import functools
import itertools
import re
from collections.abc import Callable, Container, Iterable

from preshuffle import storage
from preshuffle.errors import DataError, UsageError
from preshuffle.messages import error_at

# Where Spark, Hadoop, Hive, Impala, Beam and `datasets` write until a job has succeeded.
_SIDE_FOLDER = re.compile(
    r"_temporary|_(task_)?tmp([._].*)?|__magic.*|_impala_insert_staging|_SCRATCH.*"
    r"|beam-temp-.+|.+\.incomplete"
)
_TABLE_FILE = re.compile(r"_SUCCESS|part-([mr]-)?\d{5}.*")
# By the folder that holds it: whose log it is, and a file that shows it.
LOGS = {
    "_delta_log": ("a Delta Lake table", ".+"),
    "_spark_metadata": ("the output of a Spark stream", ".+"),
    ".hoodie": ("a Hudi table", ".+"),
    "metadata": ("an Iceberg table", r"(v\d+|\d{5}-[0-9a-f-]+)(\.gz)?\.metadata\.json(\.gz)?"),
    "snapshot": ("a Paimon table", r"snapshot-\d+"),
    "_versions": ("a Lance table", r"\d+\.manifest"),
}
_LOG = re.compile("(?:^|/)(?:" + "|".join(f"{k}/(?:{v[1]})" for k, v in LOGS.items()) + ")$")


def is_hidden(name: str) -> bool:
    """Hudi's log is not, so that it can be refused."""
    hidden = name.startswith(".") and name not in (".hoodie", "..")
    return hidden or name in ("__MACOSX", "lost+found")


def common_folder(urls: list[str]) -> str:
    folder = storage.shown(urls[0]).rpartition("/")[0] + "/"
    while folder and not all(url.startswith(folder) for url in urls):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder


def table_folders(paths: Iterable[str]) -> set[str]:
    """Returns the folders that a table tool has written, each as the start of a path."""
    split = (path.rpartition("/") for path in paths)
    return {folder + slash for folder, slash, name in split if _TABLE_FILE.fullmatch(name)}


def in_side_folder(path: str, tables: Container[str] = ()) -> bool:
    """In `tables`, any folder named _x is one, as for the tools themselves. _x=1 is a partition."""
    above = ""
    for name in path.split("/")[:-1]:
        if _SIDE_FOLDER.fullmatch(name) or (
            name[:1] == "_" and "=" not in name and above in tables
        ):
            return True
        above += f"{name}/"
    return False


def refuse_log(root: str, path: str) -> None:
    """Raises DataError if the file at `root` + `path` is part of a table's log."""
    if match := _LOG.search(path):
        raise logged_table(root + path[: match.start()], match[0].lstrip("/").partition("/")[0])


def logged_table(table: str, log: str) -> DataError:
    problem = (
        f"this is {LOGS[log][0]}, whose log ({log}/) decides which files count, and others may "
        "hold deleted or repeated rows; export it as Parquet with its own reader, or add "
        f"--exclude {log} if every file counts"
    )
    return error_at(table.rstrip("/"), None, problem)


def excluded_by(globs: tuple[str, ...], root: str, path: str) -> list[str]:
    """Returns the globs that match the end of the file's URL, or of a folder's below `root`."""
    if not globs:
        return []
    below = itertools.accumulate(path.split("/"), "{}/{}".format)
    urls = [root.lstrip("/") + each for each in below]
    return [glob for glob in globs if any(map(matcher(glob), urls))]


@functools.cache
def matcher(glob: str) -> Callable[[str], object]:
    from fsspec.utils import glob_translate

    try:
        return re.compile(glob_translate("**/" + glob.removeprefix("./").strip("/"))).match
    except (ValueError, re.error):
        raise UsageError(f"--exclude takes a glob such as 'test-*', not {glob!r}") from None
