"""Whole builds on each store give the rows of a local one."""

import json

import pytest

import pipeline
from preshuffle import storage
from tests.corpus import file_bytes, run_command


def content_hashes(dataset):
    """Returns each content_hash in the manifest."""
    found = []
    manifest = storage.read(f"{dataset}/manifest.json")
    json.loads(manifest, object_hook=lambda fields: found.append(fields.get("content_hash")))
    hashes = list(filter(None, found))
    assert hashes
    return hashes


@pytest.fixture
def uploaded(bucket, shards):
    for name, data in file_bytes(shards).items():
        storage.write(f"{bucket}/in [1]/{name}", data)
    return f"{bucket}/in [1]"


def test_a_build_in_a_bucket_is_verified_rerun_and_overwritten(
    built, bucket, uploaded, proxy, cli, small_flags
):
    output = f"{bucket}/out [1]"
    build = ["build", "--input", uploaded, "--output", output, *small_flags]
    assert cli(*build)[0] == 0
    assert content_hashes(output) == content_hashes(built)
    files = file_bytes(built).keys()
    assert storage.sizes(output).keys() == files
    assert len(proxy.requests) < 60 + 25 * len(files)
    assert cli("verify", output)[0] == 0

    proxy.requests.clear()
    assert cli(*build)[0] == 0
    assert not [request for request in proxy.requests if "parquet" in request]

    status, _, error = cli(*build, "--batches-per-chunk=1000")
    assert (status, "--overwrite" in error) == (2, True)
    assert cli(*build, "--batches-per-chunk=1000", "--overwrite")[0] == 0
    assert len(storage.sizes(f"{output}/data")) == 1
    assert cli("verify", output)[0] == 0


@pytest.mark.parametrize("bucket", ["gcs"], indirect=True)
def test_worker_processes_use_a_work_folder_elsewhere(built, bucket, uploaded, s3, small_flags):
    places = ["--input", uploaded, "--work-dir", f"{s3}/work", "--output", f"{bucket}/out"]
    result = run_command("build", *places, *small_flags, "--workers=2")
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert "Unclosed" not in result.stderr
    assert content_hashes(f"{bucket}/out") == content_hashes(built)
    assert storage.sizes(f"{s3}/work")


def test_numbered_shards_from_a_signed_url_that_drops(built, web, shards, settings_for, tmp_path):
    web.faults = [None, None, None, "drop", 503, "drop"]
    pipeline.build(settings_for(input=f"{web.url}/in/?key=secret", file_numbers="0-2"))
    assert content_hashes(tmp_path / "out") == content_hashes(built)
    assert not web.faults
    assert all(request.endswith(".jsonl.zst?key=secret") for request in web.requests)


def test_input_from_the_hub(built, hub, shards, settings_for, tmp_path):
    pipeline.build(settings_for(input=f"hf://{hub.REPOSITORY}/in"))
    assert content_hashes(tmp_path / "out") == content_hashes(built)
