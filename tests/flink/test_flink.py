"""Builds on a real Flink cluster, through its own shuffle."""

import json

from tests.corpus import file_bytes, run_command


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
