import csv
import io
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from preshuffle.errors import DataError
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.records import Records
from preshuffle.reading.settings import InputSettings, ReadSettings
from preshuffle.reading.shards import find_shards

Read = Callable[..., Records]
TEXTS = ['a, "b"; c\t]}', "two\r\nlines\\", "é 中"]


def parquet(table: Any, **options: Any) -> bytes:
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def test_an_array_gives_the_line_of_each_record(read: Read) -> None:
    content = json.dumps([{"text": text} for text in TEXTS], indent=1)
    records = read("a.json", f"\n{content}\n[]\n{content}")
    assert (records.texts, records.lines[:3]) == (TEXTS * 2, [3, 6, 9])


@pytest.mark.parametrize(
    "content", ['["a", "b"', '["a" "b"]', '["a"] x', '["a"}', '["a"], ["b"]', '["a, "b", c"]']
)
def test_a_broken_array_is_an_error_even_when_skipping(read: Read, content: str) -> None:
    with pytest.raises(DataError, match=r"a\.json line 1: "):
        read("a.json", content, on_bad_record="skip")


@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_the_header_shows_the_delimiter(read: Read, name: str, delimiter: str) -> None:
    sink = io.StringIO()
    csv.writer(sink, delimiter=delimiter).writerows([("id", " text"), *enumerate(TEXTS)])
    records = read(name, f"\ufeffsep={delimiter}\n\n" + sink.getvalue() * 2, ["id"])
    assert (records.texts, records.lines[:3]) == (TEXTS * 2, [4, 5, 7])
    assert records.fields["id"][:3] == ["0", "1", "2"]


def test_a_header_typed_by_hand_is_understood(read: Read) -> None:
    assert read("a.csv", 'ID, Text\n1, "a, b"\n2, c\n').texts == ["a, b", "c"]
    assert read("a.csv", "Text,text\na, b\n").texts == [" b"]


def test_bad_rows_are_skipped_one_by_one(read: Read) -> None:
    records = read("a.csv", b"id,text\n1,a,b\n2,\xff\n3,\n4,d\n", on_bad_record="skip")
    assert records.texts == ["d"]
    assert [each.reason for each in records.rejects] == ["bad_record", "bad_record", "empty_text"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,"a\n2,b\n', "line 2: invalid quoting"),
        ("id,body\n1,a\n", 'line 1: no "text" field .found "id", "body"'),
        ("text,text\na,b\n", "two columns"),
    ],
)
def test_a_broken_table_is_an_error(read: Read, content: str, message: str) -> None:
    with pytest.raises(DataError, match=message):
        read("a.csv", content, on_bad_record="skip")


def test_quotes_can_be_ordinary_text(read: Read) -> None:
    assert read("a.tsv", 'text\n"Hi," he said\n', csv_quotes=False).texts == ['"Hi," he said']


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("options", "texts", "lines"),
    [
        ({}, [" a\nb ", "c\n --- \nd"], [2, 6]),
        ({"doc_separator": "---"}, ["\n a\nb \n\u3000\n\nc", "d"], [1, 8]),
        ({"doc_boundary": "line"}, [" a", "b ", "c", " --- ", "d"], [2, 3, 6, 7, 8]),
        ({"doc_boundary": "file"}, ["\n a\nb \n\u3000\n\nc\n --- \nd\n"], [1]),
    ],
)
def test_plain_text_is_cut_into_documents(
    read: Read, newline: str, options: dict[str, str], texts: list[str], lines: list[int]
) -> None:
    content = "\ufeff\n a\nb \n\u3000\n\nc\n --- \nd\n".replace("\n", newline)
    records = read("a.txt", content, **options)
    assert (records.texts, records.lines) == (texts, lines)


def test_a_bad_byte_costs_one_document(read: Read) -> None:
    assert read("a.txt", b"a\n\nb\n\xff\n\nc", on_bad_record="skip").texts == ["a", "c"]
    with pytest.raises(DataError, match=r"line 4: .*--encoding"):
        read("a.txt", b"a\n\nb\n\xff\n\nc")


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()])
def test_parquet_gives_rows_and_fields(read: Read, kind: Any) -> None:
    table = pa.table({"text": pa.array([None, *TEXTS], kind), "m": [{"n": n} for n in range(4)]})
    records = read("a.parquet", parquet(table, row_group_size=3), ["m.n", "absent"])
    assert (records.texts, records.lines) == (TEXTS, [2, 3, 4])
    assert records.fields == {"m.n": [1, 2, 3], "absent": [None] * 3}
    assert [each.reason for each in records.rejects] == ["null_text"]


def test_parquet_faults_are_named(read: Read) -> None:
    content = parquet(pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())}))
    assert read("a.parquet", content, on_bad_record="skip").texts == ["a"]
    with pytest.raises(DataError, match="row 2: "):
        read("a.parquet", content)
    with pytest.raises(DataError, match='no "body" field'):
        read("a.parquet", content, text_field="body")
    with pytest.raises(DataError, match="truncated"):
        read("a.parquet", content[:-5])
    with pytest.raises(DataError, match=r"row 2: .*--max-record-size"):
        read("a.parquet", parquet(pa.table({"text": ["a", "b" * 200]})), max_record_size=100)


def test_large_parquet_comes_in_pieces_with_a_checksum(tmp_path: Path) -> None:
    texts = [random.Random(n).randbytes(10_000).hex() for n in range(1800)]
    content = parquet(pa.table({"text": texts}), compression="none")
    (tmp_path / "a.parquet").write_bytes(content)
    (shard,) = find_shards(InputSettings(input=(str(tmp_path),)), ReadSettings()).shards
    reader = ShardReader(shard, ReadSettings())
    parts = [piece.parse().texts for piece in reader]
    assert len(parts) > 5
    assert [text for part in parts for text in part] == texts
    assert (reader.bytes_read, reader.checksum) == (shard.size, xxhash.xxh3_128_hexdigest(content))


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.zst", "a.json", "a.csv", "a.txt", "a.parquet"]
)
def test_an_empty_shard_has_no_records(read: Read, name: str) -> None:
    assert read(name, b"") == Records()
