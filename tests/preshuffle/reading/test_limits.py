"""Huge and absurd records, read in a process that may map 3 GB."""

import io
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

MIB = 1 << 20
READ = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, 3 * 10**9))
from preshuffle.errors import DataError
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.settings import InputSettings, ReadSettings
from preshuffle.reading.shards import find_shards
(shard,) = find_shards(InputSettings(input=sys.argv[1]), ReadSettings()).shards
try:
    print(sum(len(t) for piece in ShardReader(shard, ReadSettings()) for t in piece.parse().texts))
except DataError as error:
    print(error)
"""


def read_capped(path: Path, frames: Iterable[bytes]) -> str:
    path.write_bytes(b"".join(frames))
    done = subprocess.run(
        [sys.executable, "-c", READ, str(path)],
        cwd=Path(__file__).parents[3],
        # Each thread maps memory of its own, and there would be one per core.
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def letters(before: bytes, mebibytes: int, after: bytes = b"") -> list[bytes]:
    middle = zstandard.compress(b"a" * MIB)
    return [zstandard.compress(before), *[middle] * mebibytes, zstandard.compress(after)]


@pytest.mark.parametrize(
    ("kind", "start"), [("jsonl", b'{"text":"'), ("json", b'["'), ("csv", b"text\n"), ("txt", b"")]
)
def test_gigabytes_without_a_newline_are_refused(tmp_path: Path, kind: str, start: bytes) -> None:
    assert "--max-record-size" in read_capped(tmp_path / f"a.{kind}.zst", letters(start, 8192))


def test_a_record_near_the_limit_is_read(tmp_path: Path) -> None:
    frames = letters(b'{"text":"', 255, b'"}\n')
    assert read_capped(tmp_path / "a.jsonl.zst", frames) == str(255 * MIB)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_absurd_nesting_is_refused(tmp_path: Path, name: str) -> None:
    record = b'{"text":"a","m":' + b"[" * MIB + b"]" * MIB + b"}"
    content = record if name == "a.jsonl" else b"[" + record + b"]"
    assert "nested too deeply" in read_capped(tmp_path / name, [content])


def test_a_parquet_dictionary_that_inflates_is_read_in_steps(tmp_path: Path) -> None:
    column = pa.DictionaryArray.from_arrays([0] * 256, ["a" * 12 * MIB])
    sink = io.BytesIO()
    options = {"store_schema": False, "dictionary_pagesize_limit": 100 * MIB}
    pq.write_table(pa.table({"text": column}), sink, compression="zstd", **options)
    assert read_capped(tmp_path / "a.parquet", [sink.getvalue()]) == str(256 * 12 * MIB)


def test_the_longest_zstd_window_is_read(tmp_path: Path) -> None:
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    sink = io.BytesIO()
    compressor = zstandard.ZstdCompressor(compression_params=parameters)
    with compressor.stream_writer(sink, closefd=False) as writer:
        writer.write(b'{"text":"abc"}\n')
    assert zstandard.get_frame_parameters(sink.getvalue()).window_size == 2**31
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi"
    assert read_capped(tmp_path / "a.jsonl.zst", [skippable, sink.getvalue()] * 2) == "6"


@pytest.mark.parametrize(
    ("kind", "before", "value", "after"),
    [
        ("jsonl", b'{"text":"a","m":[', b"{},", b'{}],"n":NaN}'),
        ("jsonl", b'{"text":[', b"[],", b"[]]}"),
        ("json", b'[{"text":[', b"{},", b"{}]}]"),
        ("csv", b"text\n", b"ab,", b"\n"),
    ],
)
def test_a_record_of_millions_of_values_is_refused(tmp_path, kind, before, value, after):
    frames = map(zstandard.compress, [before, value * 5_000_000, after])
    assert "over 4,194,304 values" in read_capped(tmp_path / f"a.{kind}.zst", frames)


def test_values_that_are_passed_over_and_commas_in_a_text_do_not_count(tmp_path):
    record = (
        b'{"text":"' + b",[" * 3_000_000 + b'","m":[' + b"0," * 5_000_000 + b'0]}\n{"text":"a"}\n\n'
    )
    assert read_capped(tmp_path / "a.jsonl", [record]) == "6000001"


@pytest.mark.parametrize("small_rows", [0, 300])
def test_a_parquet_row_of_millions_of_values_is_refused(tmp_path, small_rows):
    lists = pa.ListArray.from_arrays([0] * (small_rows + 1) + [5_000_000], pa.repeat("", 5_000_000))
    pq.write_table(pa.table({"text": lists}), file := io.BytesIO())
    assert "over 4,194,304 values" in read_capped(tmp_path / "a.parquet", [file.getvalue()])
