"""What a file's name says: its format, its compression, its number, and whether it is data."""

import re

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.messages import error_at
from preshuffle.reading.settings import ReadSettings

_FORMATS = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "arrows": "arrow",
    "feather": "arrow",
    "csv": "csv",
    "tsv": "tsv",
    "txt": "text",
    "text": "text",
    **dict.fromkeys(["tar", "tgz", "tbz", "tbz2", "txz", "tzst"], "tar"),
}
_COMPRESSIONS = {
    "zst": "zstd",
    "zstd": "zstd",
    "gz": "gzip",
    "gzip": "gzip",
    "bz2": "bzip2",
    "xz": "xz",
}
# Whole names only: license_plates.jsonl and metadata.parquet may well be data.
_COMPANION = re.compile(
    r"""
    (readme|licen[cs]e)([-_.](mit|apache|bsd|gpl|cc|en|zh|cn|data)\b[-.\w]*?)?(\.(txt|md|rst))?
    | (copying|notice|authors|changelog|citation|requirements|urls)(\.(txt|md|rst|cff))?
    | (.*[-_.])?((md5|sha\d+)(sums?)?|checksums?)(\.txt)?
    | checksums?\.(json|csv|tsv)
    | (dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant|state|stats|index
        |meta|metadata|manifest|config|schema)\.json
    | manifest\.txt | _success | _(common_)?metadata | thumbs\.db | desktop\.ini | .*\.crc
    | cache-[0-9a-f]{16}\w*\.arrow  # What `datasets` leaves beside a table that it has mapped.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def base_name(url: str) -> str:
    return storage.shown(url).rpartition("/")[2]


def compression(url: str) -> str | None:
    return _COMPRESSIONS.get(base_name(url).rpartition(".")[2].lower())


def known_format(url: str, read: ReadSettings) -> str | None:
    if read.input_format != "auto":
        return read.input_format
    extensions = base_name(url).lower().split(".")[1:]
    if extensions and extensions[-1] in _COMPRESSIONS:
        extensions.pop()
    return _FORMATS.get(extensions[-1]) if extensions else None


def input_format(url: str, read: ReadSettings) -> str | None:
    return known_format(url, read) or read.format_of_others


def no_format(name: str) -> DataError:
    problem = "the extension names no format that can be read"
    formats = "jsonl, json, parquet, arrow, csv, tsv or text"
    return error_at(name, None, f"{problem}; set --input-format to {formats}")


def is_companion(url: str) -> bool:
    """Tells a README, a licence, checksums or metadata from the data that they describe."""
    return _COMPANION.fullmatch(base_name(url)) is not None


def number(url: str) -> int | None:
    """Returns the last number in the name: 3 for 03.jsonl.bz2 or c4.00003-of-01024.json.gz."""
    stem = re.sub(r"[-_]of[-_][0-9]+|\.bz2$", "", base_name(url).lower())
    numbers = re.findall(r"[0-9]+", stem)
    return int(numbers[-1]) if numbers else None
