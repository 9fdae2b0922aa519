"""Builds on a real Flink cluster, through its own shuffle."""

import json

import apache_beam as beam

import pipeline
from tests.corpus import file_bytes, run_command, write_shard, write_shards
from tests.near import families
from tests.own_pipeline import accounts_as_counters, counters, in_a_row, varied_records
from transforms import MapDocuments


def content_hash(dataset):
    return json.loads((dataset / "manifest.json").read_text())["content_hash"]


def test_flink_writes_what_one_machine_writes(flink, built, shards, small_flags, tmp_path):
    output = tmp_path / "out"
    pieces = ["--workers=4", "--partitions=3", "--block-size=0.01", "--part-size=0.004"]
    result = run_command(
        "build", "--input", shards, "--output", output, *small_flags, *pieces, *flink
    )
    assert result.returncode == 0, result.stderr
    lines = result.stderr.splitlines()
    assert lines[-1].endswith(": done")
    assert all(line.startswith("Job ") for line in lines), result.stderr
    assert content_hash(output) == content_hash(built)
    assert file_bytes(output / "data") == file_bytes(built / "data")
    assert run_command("verify", output).returncode == 0


def test_a_workers_error_is_one_line(flink, small_flags, tmp_path):
    shard = tmp_path / "bad.jsonl"
    shard.write_text('{"text": "fine"}\n' * 5000 + "{broken\n")
    command = ["build", "--input", shard, "--output", tmp_path / "out", *small_flags]
    local, remote = run_command(*command), run_command(*command, *flink)
    assert remote.returncode == local.returncode == 1
    *states, error = remote.stderr.splitlines()
    assert error == local.stderr.splitlines()[-1]
    assert all(line.startswith("Job ") for line in states), remote.stderr
    assert states[-1].endswith(": failed")


def test_a_pipeline_of_ones_own_gives_the_same_files_and_counts(flink, settings_for, tmp_path):
    write_shards(tmp_path / "in", varied_records(), 7)
    recipe = {"source_field": "meta.set", "id_field": "id", "keep_if": "meta.score>=0.2"}
    recipe |= {"split_long_docs": 120, "on_bad_record": "skip", "dedup": "exact"}
    recipe |= {"shuffle": "rows", "block_size": 0.005, "workers": 2, "partitions": 2}
    manifest = pipeline.build(settings_for(output=tmp_path / "command", **recipe))
    job = pipeline.prepare(settings_for(**recipe))
    with pipeline.make_pipeline(job, flink) as root:
        in_a_row(root, job, MapDocuments(lambda text, record: text), beam.Reshuffle())
    for folder in "data", "documents", "spans":
        assert file_bytes(tmp_path / "out" / folder) == file_bytes(tmp_path / "command" / folder)
    assert counters(root.result) == accounts_as_counters(manifest)


def test_a_stage_is_the_same_on_flink(flink, built, shards, settings_for, tmp_path):
    stage = {"after": built, "from_step": 40, "steps": 60, "validation_fraction": 0.1}
    pipeline.build(settings_for(**stage, output=tmp_path / "here"))
    pipeline.build(settings_for(**stage, workers=2, partitions=3, block_size=0.01), flink)
    for folder in "data", "validation":
        assert file_bytes(tmp_path / "out" / folder) == file_bytes(tmp_path / "here" / folder) != {}


def test_near_duplicates_are_the_same_on_flink(flink, settings_for, tmp_path):
    write_shards(tmp_path / "in", families(), 5)
    recipe = {"dedup": "near", "partitions": 3, "block_size": 0.05, "workers": 2}
    manifest = pipeline.build(settings_for(**recipe, output=tmp_path / "here"))
    pipeline.build(settings_for(**recipe), flink)
    assert manifest.accounts.documents.dropped["near_duplicate"] > 50
    for folder in "data", "documents", "sketches":
        assert file_bytes(tmp_path / "out" / folder) == file_bytes(tmp_path / "here" / folder)


def test_edit_and_find_are_the_same_on_flink(flink, built, texts, tmp_path, cli):
    lists = {"insert": ["a canary"], "remove": texts[:9], "fill": texts[::-1]}
    edit = [f"--{n}={write_shard(tmp_path / f'{n}.jsonl', each)}" for n, each in lists.items()]
    for name, runner in ("here", []), ("there", ["--workers=2", *flink]):
        assert (
            cli("edit", built, "--output", tmp_path / name, *edit, "--copies=40", *runner)[0] == 0
        )
    for folder in "data", "documents", "insertions":
        assert (
            file_bytes(tmp_path / "there" / folder) == file_bytes(tmp_path / "here" / folder) != {}
        )
    find = ["find", tmp_path / "there", "river stone", "--json"]
    here, there = (
        cli(*find),
        cli(*find, "--output", tmp_path / "counts.parquet", "--workers=2", *flink),
    )
    assert json.loads(there[1]) == json.loads(here[1]) and json.loads(here[1])["cut"]
