import json
from collections.abc import Callable
from typing import Any

import pytest

from preshuffle.errors import DataError, UsageError
from preshuffle.reading.records import Records
from preshuffle.reading.settings import ReadSettings

Read = Callable[..., Records]
TEXTS = ["café \u2028 中文 😀", " two\r\nlines\n", " "]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip("\n"),
        "\n".join(json.dumps(text) for text in TEXTS),
        "\n".join(json.dumps({"text": t, "m": [float("nan"), 10**40, "\ud800"]}) for t in TEXTS),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "é [1].NDJSON", "a.json"])
@pytest.mark.parametrize("whole", [False, True])
def test_spellings_give_the_same_texts(read: Read, content: str, name: str, whole: bool) -> None:
    records = read(name, content, whole=whole)
    assert (records.texts, records.rejects, records.repaired) == (TEXTS, [], 0)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "gb18030"])
def test_another_encoding_needs_its_flag(read: Read, encoding: str) -> None:
    assert read("a.jsonl", CLEAN.encode(encoding), encoding=encoding).texts == TEXTS
    with pytest.raises(DataError, match=r"line 1: .*--encoding"):
        read("a.jsonl", CLEAN.encode(encoding))


def test_a_byte_that_the_encoding_lacks_costs_one_record(read: Read) -> None:
    content = b'{"text": "\x81"}\n{"text": "\xe9"}\n'
    records = read("a.jsonl", content, encoding="cp1252", on_bad_record="skip")
    assert (records.texts, [each.line for each in records.rejects]) == (["é"], [1])


def test_null_and_empty_texts_are_counted(read: Read) -> None:
    records = read("a.jsonl", '{"text":null}\n\n{"text":""}\n{"text":["a","b"]}\n{"text":NaN}')
    assert (records.texts, records.lines) == (["a\n\nb"], [4])
    reasons = [(each.line, each.reason) for each in records.rejects]
    assert reasons == [(1, "null_text"), (3, "empty_text"), (5, "null_text")]


@pytest.mark.parametrize("escape", [r"\ud800", r"\uDC00"])
def test_a_lone_surrogate_is_repaired(read: Read, escape: str) -> None:
    records = read("a.jsonl", f'{{"text": "a{escape}b \\ud83d\\ude00"}}\n')
    assert (records.texts, records.repaired) == (["a\ufffdb 😀"], 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"content": "x", "id": 1}', 'no "text" field (found "content", "id"); set --text-field'),
        (b'{"\\u001b[2J\\n": 1}', r'found "\x1b[2J\n"'),
        (b'{"text": "a"}{"text": "b"}', "one record a line"),
        (b'{"text": "cut', "invalid JSON"),
        (b'{"text": "\xff"}', "--encoding"),
        (b'{"text": "\xed\xa0\x80"}', "--encoding"),
        (b'{"text": 7}', "not text"),
        (b'{"text": {"en": "x"}}', 'found "text.en"'),
        (b"[1]", "--input-format json"),
        (b"null", "not a JSON object"),
    ],
)
def test_a_bad_record_stops_or_is_skipped(read: Read, line: bytes, message: str) -> None:
    content = GOOD + line + b"\n" + GOOD
    with pytest.raises(DataError, match=r"^a\.jsonl line 2: ") as caught:
        read("a.jsonl", content)
    assert message in str(caught.value)
    assert str(caught.value).isprintable()
    records = read("a.jsonl", content, on_bad_record="skip")
    assert records.lines == [1, 3]
    assert [(each.line, each.reason) for each in records.rejects] == [(2, "bad_record")]


def test_records_and_lines_that_only_add_up_are_refused(read: Read) -> None:
    with pytest.raises(DataError, match="line 1"):
        read("a.jsonl", '{"text":"a"}{"text":\n"b"}\n')


@pytest.mark.parametrize("key", ["a.b", 'say "hi"', "back\\slash", "文本", "__class__"])
def test_any_key_can_hold_the_text(read: Read, key: str) -> None:
    content = json.dumps({key: "literal", "a": {"b": "nested"}})
    assert read("a.jsonl", content, text_field=key).texts == ["literal"]
    assert read("a.jsonl", content, fields=["a"], text_field=key).texts == ["literal"]


def test_fields_are_joined_and_come_with_each_text(read: Read) -> None:
    rows = [{"t": "T", "p": {"body": "B", "n": 1}}, {"t": None, "p": {"body": "C"}}]
    content = "\n".join(map(json.dumps, [*rows, {"t": None, "p": None}]))
    options = {"text_field": ("t", "p.body"), "text_joiner": r":\n"}
    records = read("a.jsonl", content, ["p.n"], True, **options)
    assert (records.texts, records.fields) == (["T:\nB", "C"], {"p.n": [1, None]})
    assert (records.whole, records.rejects[0].reason) == (rows, "null_text")


@pytest.mark.parametrize("end", [b"", b"\n", b"\n" + GOOD])
def test_the_size_limit_is_exact(read: Read, end: bytes) -> None:
    content = GOOD * 5 + b'"' + b"x" * 98 + b'"' + end
    assert len(read("a.jsonl", content, max_record_size=100).texts[5]) == 98
    with pytest.raises(DataError, match=r"line 6: .*--max-record-size"):
        read("a.jsonl", content, max_record_size=99)


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"text_field": ()},
        {"doc_separator": "a\nb"},
        {"doc_separator": "---", "doc_boundary": "file"},
    ],
)
def test_settings_that_cannot_work_are_refused(options: dict[str, Any]) -> None:
    with pytest.raises(UsageError):
        ReadSettings(**options)


def test_a_path_through_a_list_of_objects_gives_their_texts(read) -> None:
    turns = [{"role": "user", "content": "Hi"}, {"call": "f"}, {"content": "Hello"}]
    line = json.dumps({"messages": turns})
    assert read("a.jsonl", line, text_field=("messages.content",)).texts == ["Hi\n\nHello"]
    with pytest.raises(DataError, match=r'list of objects \(found "messages.role", "messages.con'):
        read("a.jsonl", line, text_field=("messages",))
    with pytest.raises(DataError, match=r'no "messages.text" field \(found "messages.role"'):
        read("a.jsonl", line, text_field=("messages.text",))
    with pytest.raises(DataError, match="a list of int and str, not text"):
        read("a.jsonl", '{"text": ["a", 1]}')
