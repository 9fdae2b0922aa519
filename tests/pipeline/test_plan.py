"""`preshuffle plan` foresees what `build` does."""

import re

import pytest

import preshuffle
from tests import reference
from tests.corpus import make_texts, write_shard


def facts(output):
    return dict(re.findall(r"^  (\w+) +(.+)", output.partition("A row would")[0], re.MULTILINE))


@pytest.mark.parametrize(
    "flags", [[], ["--packing=truncate"], ["--steps=700", "--min-doc-tokens=20"]]
)
def test_a_sample_of_everything_is_exact(cli, shards, small_flags, tmp_path, flags):
    arguments = ["--input", shards, "--output", tmp_path / "out", *small_flags, *flags]
    status, output, _ = cli("plan", *arguments)
    assert status == 0 and not (tmp_path / "out").exists()
    assert re.search(r"A row would read like this:\n\ndoc\d+", output)
    cli("build", *arguments)
    layout = preshuffle.verify(tmp_path / "out").splits["train"].layout
    assert facts(output)["batches"].startswith(f"{layout.batches} of 4 x {layout.row_length}")
    assert facts(output)["chunks"] == str(layout.chunk_count)


def test_a_part_of_a_large_input_is_scaled_up(cli, pythia, small_flags, tmp_path):
    texts = make_texts(2000, longest=400)
    for number in range(40):
        write_shard(tmp_path / f"in/{number}.jsonl", texts)
    found = facts(cli("plan", "--input", tmp_path / "in", *small_flags)[1])
    assert int(found["sample"].split()[2].replace(",", "")) < 40_000
    tokens = 40 * sum(len(reference.encode(pythia, text)) + 1 for text in texts)
    assert float(found["tokens"].partition("M")[0]) == pytest.approx(tokens / 1e6, rel=0.02)
    # Long documents weigh on the sample, so their number is known less well.
    assert float(found["documents"].partition("k")[0]) == pytest.approx(80, rel=0.1)


def test_a_mistake_shows_before_any_build(cli, shards, small_flags):
    status, _, error = cli("plan", "--input", shards, *small_flags, "--text-field=body")
    assert status == 1 and 'no "body" field' in error


def test_mixing_is_foreseen_and_checked(cli, texts, small_flags, tmp_path):
    inputs = {"a": texts[:30], "b": texts[30:]}
    flags = [f"--input={n}={write_shard(tmp_path / f'{n}.jsonl', t)}" for n, t in inputs.items()]
    assert re.search(
        r"50.0% of tokens, [45]\.\d\d passes: a",
        cli("plan", *flags, *small_flags, "--weight=a=0.5")[1],
    )
    assert "no source is named 'c'" in cli("plan", *flags, *small_flags, "--weight=c=0.5")[2]
    assert (
        "no source 'c'"
        in cli("plan", *flags, *small_flags, "--weight=c=0.5", "--source-field=x")[1]
    )


@pytest.mark.parametrize(
    "flags", [[], ["--seq-length=512", "--batch-size=8"], ["--packing=truncate"]], ids=str
)
def test_the_size_of_the_chunks_is_foreseen(cli, small_flags, tmp_path, flags):
    write_shard(tmp_path / "in/a.jsonl", make_texts(1500))
    arguments = ["--input", tmp_path / "in", "--output", tmp_path / "out", *small_flags, *flags]
    foreseen = re.fullmatch(r"([\d.]+) kB of chunks", facts(cli("plan", *arguments)[1])["output"])
    cli("build", *arguments)
    size = sum(path.stat().st_size for path in (tmp_path / "out/data").iterdir())
    assert float(foreseen[1]) * 1000 == pytest.approx(size, rel=0.1)
