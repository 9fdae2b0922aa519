"""The files that the docs show."""

import contextlib
import json
import os
import runpy
import sqlite3
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq

import pipeline
import preshuffle
from tests.corpus import make_texts, write_shard
from tests.generated import ROOT
from tests.transforms.test_documents import listed


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(os.fspath, arguments)])
    runpy.run_path(ROOT / "examples" / name)


def test_the_example_scrubs_addresses(cli, tmp_path, monkeypatch):
    texts = [f"{text} mail jo.{n}@example.org now" for n, text in enumerate(make_texts(100))]
    records = [{"text": t, "id": n, "meta": {"pile_set_name": "web"}} for n, t in enumerate(texts)]
    write_shard(tmp_path / "a.jsonl", records)
    run_example(monkeypatch, "scrub_emails.py", tmp_path / "a.jsonl", out := tmp_path / "out")
    assert json.loads(cli("find", out, "@example", "--json")[1])["matches"] == 0
    assert json.loads(cli("find", out, "mail <EMAIL> now", "--json")[1])["matches"] > 50
    assert listed(out, "file, line, source, id") == [
        ("a.jsonl", n + 1, "web", str(n)) for n in range(100)
    ]


def test_the_example_builds_from_beams_parquet_reader(cli, texts, tmp_path, monkeypatch):
    columns = {"content": texts, "site": ["a", "b"] * 150, "url": [f"u{n}" for n in range(300)]}
    for number in range(2):
        pq.write_table(pa.table(columns)[150 * number :][:150], tmp_path / f"{number}.parquet")
    run_example(monkeypatch, "from_parquet.py", tmp_path / "*.parquet", out := tmp_path / "out")
    fields = {"text_field": "content", "source_field": "site", "seq_length": 128, "batch_size": 8}
    places = {"input": tmp_path / "*.parquet", "output": tmp_path / "command"}
    manifest = pipeline.build(pipeline.Settings(**fields, **places, workers=1))
    ours = preshuffle.verify(out)
    assert (ours.content_hash, ours.sources) == (manifest.content_hash, manifest.sources)
    (trace,) = json.loads(cli("trace", out, "--id", "u151", "--json")[1])
    assert (trace["origin"]["file"], trace["origin"]["source"]) == (f"{tmp_path}/1.parquet", "b")
    assert trace["spans"]


def test_the_example_builds_from_sqlite(texts, tmp_path, monkeypatch):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "pages.db")) as database, database:
        database.execute("CREATE TABLE pages (url TEXT, body TEXT)")
        database.executemany("INSERT INTO pages VALUES (?, ?)", enumerate(texts))
    run_example(monkeypatch, "from_sqlite.py", tmp_path / "out", path)
    assert listed(tmp_path / "out", "file, id", "tokens > 0") == [
        (str(path), str(n)) for n in range(300)
    ]


def test_the_example_drops_with_a_reason(texts, tmp_path, monkeypatch, capsys):
    write_shard(tmp_path / "a.jsonl", ["// DO NOT EDIT", "", *texts])
    run_example(monkeypatch, "own_step.py", tmp_path / "a.jsonl", tmp_path / "out")
    dropped = listed(tmp_path / "out", "line, dropped", "dropped IS NOT NULL")
    assert sorted(dropped) == [(1, "generated"), (2, "empty_text")]
    assert "dropped_generated 1\n" in capsys.readouterr().out


def test_the_example_rules_rewrite_and_drop(cli, texts, small_flags, tmp_path, monkeypatch):
    records = [{"text": "spam", "url": "https://spam.example/1"}]
    records += [{"text": text, "url": "https://example.org"} for text in ["e\u0301", *texts]]
    shard, out = write_shard(tmp_path / "a.jsonl", records), tmp_path / "out"
    monkeypatch.chdir(ROOT / "examples")
    rules = "--map-function=rules:tidy", "--filter-function=rules:keep"
    assert cli("build", "--input", shard, "--output", out, *rules, *small_flags)[0] == 0
    assert listed(out, "line, dropped", "dropped IS NOT NULL") == [(1, "function_keep")]
    assert cli("trace", out, "--text", "\xe9")[1].startswith("a.jsonl:2")


def test_the_demo_runs(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py", tmp_path], text=True
    )
    assert len(output.partition("The first row that a model would see:")[2]) > 256
