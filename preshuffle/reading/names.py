"""What a file's name says: its format, its compression, its number, and whether it is data."""

import re

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.messages import printable
from preshuffle.reading.settings import ReadSettings

_FORMATS = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "parquet": "parquet",
    "pq": "parquet",
    "csv": "csv",
    "tsv": "tsv",
    "txt": "text",
    "text": "text",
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


def input_format(url: str, read: ReadSettings) -> str:
    found = known_format(url, read)
    if found is None:
        raise DataError(
            f"{printable(storage.shown(url))}: the extension names no format that can be read; "
            "set --input-format to jsonl, json, parquet, csv, tsv or text"
        )
    return found


def is_companion(url: str) -> bool:
    """Tells a README, a licence, checksums or metadata from the data that they describe."""
    return _COMPANION.fullmatch(base_name(url)) is not None


def number(url: str) -> int | None:
    """Returns the last number in the name: 3 for 03.jsonl.bz2 or c4.00003-of-01024.json.gz."""
    stem = re.sub(r"[-_]of[-_][0-9]+|\.bz2$", "", base_name(url).lower())
    numbers = re.findall(r"[0-9]+", stem)
    return int(numbers[-1]) if numbers else None
