"""`convert` and `tokenize` write in a bucket what they write on disk."""

from preshuffle import storage
from tests.corpus import file_bytes


def test_a_bucket_gets_the_same_files_and_no_others(bucket, shards, pythia, cli, tmp_path):
    for folder in bucket, tmp_path / "out":
        lines = f"{folder}/x.jsonl.zst"
        assert cli("convert", "--input", shards, "--output", lines, "--workers=1")[0] == 0
        flags = "--output-prefix", f"{folder}/p", "--tokenizer", pythia, "--workers=1"
        assert cli("tokenize", "--input", lines, *flags)[0] == 0
    written = {name: storage.read(f"{bucket}/{name}") for name in storage.sizes(bucket)}
    assert written == file_bytes(tmp_path / "out")
