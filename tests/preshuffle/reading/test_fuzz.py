"""Seeded files, cut into frames and pieces at random, whole and damaged."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import random
from collections.abc import Callable

import pytest
import zstandard

from preshuffle.errors import DataError
from preshuffle.reading.records import Records

Read = Callable[..., Records]
COMPRESS: dict[str, Callable[[bytes], bytes]] = {
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "gz": lambda data: gzip.compress(data, 1, mtime=0),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}
FORMATS = ["jsonl", "json", "csv", "txt"]


def some_texts(rng: random.Random, count: int) -> list[str]:
    bits = [*'ab "\\,[]{}é😀\t\u2028', "x\ny"]
    return ["w" + "".join(rng.choices(bits, k=rng.randrange(20))) for _ in range(count)]


def written(kind: str, texts: list[str], rng: random.Random) -> tuple[bytes, list[int]]:
    """Returns a file that holds `texts`, and the line where each begins."""
    newline = rng.choice(["\n", "\r\n"])
    content = {"json": "[", "csv": "text" + newline}.get(kind, "")
    lines = []
    for index, text in enumerate(texts):
        content += "," * (kind == "json" and index > 0) + newline * rng.randrange(3)
        lines.append(content.count("\n") + 1)
        if kind == "csv":
            sink = io.StringIO()
            csv.writer(sink, lineterminator=newline).writerow([text])
            content += sink.getvalue()
        elif kind == "txt":
            content += (text + "\n\n").replace("\n", newline)
        else:
            content += json.dumps({"text": text}, ensure_ascii=rng.random() < 0.5) + newline
    return (content + "]" * (kind == "json")).encode(), lines


def frames(content: bytes, extension: str, rng: random.Random) -> list[bytes]:
    cuts = sorted(rng.choices(range(len(content) + 1), k=rng.randrange(30)))
    edges = itertools.pairwise([0, *cuts, len(content)])
    return [COMPRESS[extension](content[start:end]) for start, end in edges]


@pytest.mark.parametrize("kind", FORMATS)
def test_no_record_is_lost_wherever_frames_and_pieces_end(read: Read, kind: str) -> None:
    rng = random.Random(kind)
    for _ in range(100):
        texts, extension = some_texts(rng, rng.randrange(30)), rng.choice(list(COMPRESS))
        content, lines = written(kind, texts, rng)
        stored = b"".join(frames(content, extension, rng))
        # A low limit on records makes pieces small too.
        records = read(f"a.{kind}.{extension}", stored, max_record_size=rng.randrange(260, 600))
        assert (records.texts, records.lines, records.rejects) == (texts, lines, [])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("extension", ["zst", "gz"])
def test_records_larger_than_a_piece(read: Read, kind: str, extension: str) -> None:
    rng = random.Random(0)
    texts = [text * rng.choice([1, 90_000]) for text in some_texts(rng, 10)]
    content, lines = written(kind, texts, rng)
    records = read(f"a.{kind}.{extension}", COMPRESS[extension](content))
    assert (records.texts == texts, records.lines) == (True, lines)


@pytest.mark.parametrize("extension", COMPRESS)
def test_a_damaged_archive_never_passes_for_a_shorter_one(read: Read, extension: str) -> None:
    rng = random.Random(extension)
    texts = some_texts(rng, 30)
    parts = frames(written("jsonl", texts, rng)[0], extension, rng)
    stored, name = b"".join(parts), f"a.jsonl.{extension}"
    between_frames = set(itertools.accumulate(map(len, parts)))
    for at in rng.sample(range(1, len(stored)), 150):
        if at not in between_frames:
            with pytest.raises(DataError):
                read(name, stored[:at], on_bad_record="skip")
        flipped = stored[:at] + bytes([stored[at] ^ 1 << rng.randrange(8)]) + stored[at + 1 :]
        with contextlib.suppress(DataError):
            assert read(name, flipped, on_bad_record="skip").texts == texts
    with pytest.raises(DataError):
        read(name, stored + b"trailing rubbish")


@pytest.mark.parametrize("kind", FORMATS)
def test_damaged_content_gives_records_or_a_message(read: Read, kind: str) -> None:
    rng = random.Random(kind)
    for _ in range(300):
        content = bytearray(written(kind, some_texts(rng, 8), rng)[0])
        for _ in range(3):
            content[rng.randrange(len(content))] = rng.choice(b'\0\xff\n\r"\\[]{},u')
        try:
            records = read(f"a.{kind}", bytes(content), on_bad_record="skip")
        except DataError as error:
            assert kind in ("json", "csv")
            assert str(error).isprintable()
            continue
        assert all(text.encode() for text in records.texts)
        if kind == "jsonl":
            expected = [n for n, line in enumerate(content.split(b"\n"), 1) if line.strip()]
            assert sorted(records.lines + [each.line for each in records.rejects]) == expected
