import gzip
import io
import pickle
import random
import sqlite3
import zipfile

import numpy as np
import pytest

from preshuffle.errors import DataError
from tests.corpus import as_arrow, as_parquet, as_tar

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 12345\n" % (b"a" * 64)
CRAWL = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 4\r\n\r\ntext\r\n\r\n"


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "plain words " * 50)
    return file.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table texts (text)")
    return connection.serialize()


def array():
    np.save(file := io.BytesIO(), np.arange(9))
    return file.getvalue()


FOREIGN = {
    "a ZIP archive": zipped(),
    "a 7z archive": b"7z\xbc\xaf\x27\x1c\0\4" + bytes(24),
    "compressed with LZ4": b"\x04\x22\x4d\x18\x64\x40\xa7 plain words",
    "compressed twice": gzip.compress(gzip.compress(b"plain words")),
    "a web crawl": gzip.compress(CRAWL),
    "a PDF document": b"%PDF-1.7\n1 0 obj\n<< /Type /Catalog >>\n",
    "an SQLite database": database(),
    "a Python pickle": pickle.dumps(["plain words"], 4),
    "Python pickle": pickle.dumps(["plain words " * 200], 2),
    "binary data, not text": (3000).to_bytes(8, "little") + b"crc!" + b"a TFRecord " * 300,
    "a NumPy array": array(),
    "a Git LFS": POINTER,
    "git-annex pointer": b"/annex/objects/SHA256E-s12345--abc.jsonl\n",
    "Parquet data": as_parquet(["a"]),
    "Arrow data": as_arrow(["a"]),
    "binary data": random.Random(1).randbytes(5000),
    "is binary data": np.arange(5000, dtype="<u2").tobytes(),
}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("what", FOREIGN)
def test_a_file_is_refused_as_what_it_is(read, name, what):
    for file, content in (name, FOREIGN[what]), ("a.tar", as_tar({name: FOREIGN[what]})):
        with pytest.raises(DataError, match=what) as caught:
            read(file, content, on_bad_record="skip")
        assert "skip" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.parquet", "a.arrow", "a.tar.gz", "a.wet"])
def test_a_pointer_under_any_name(read, name):
    with pytest.raises(DataError, match="git lfs pull"):
        read(name, POINTER)


def test_a_format_given_by_hand_lets_nothing_through(read):
    for content in (CRAWL, zipped()):
        with pytest.raises(DataError, match="this is a"):
            read("a.bin", content, input_format="text", encoding="latin-1")


@pytest.mark.parametrize(
    "text",
    [
        "PK is a pharmacological term",
        "PAR1 is a receptor",
        "ORC armies marched",
        "WARC/1.0 is a format for crawls",
        "%PDF-files are everywhere",
        "<html>a page saved as text</html>",
        "\x1b[31ma\x1b[0m \x1b[32mlog\x1b[0m \x1b[1min colour\x1b[0m",
        "a stray \0 in a line",
    ],
)
def test_text_that_only_looks_foreign_is_read(read, text):
    assert read("a.txt", text).texts == [text]
