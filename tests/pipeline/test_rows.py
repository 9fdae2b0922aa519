"""The rows equal the reference's, and depend on nothing but documents, settings and seed."""

import os
import random
import resource
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import pipeline
import preshuffle
from preshuffle.build import arrange, assemble, blocks, finish, gathering
from preshuffle.engine import workspace
from tests import reference
from tests.conftest import download_tokenizer
from tests.corpus import file_bytes, make_texts, read_rows, write_shard, write_shards

MIB = 2**20


@st.composite
def corpora(draw):
    """Short texts, copies, empty ones, and one that is longer than a row, a part and a chunk."""
    texts = make_texts(draw(st.integers(20, 60)), seed=draw(st.integers(0, 99)), longest=12)
    texts += draw(st.lists(st.sampled_from(texts), max_size=6))
    texts += draw(st.lists(st.text(max_size=20), max_size=4))
    texts += ["a very long document " * draw(st.integers(60, 120)), "a <|endoftext|> b"]
    return draw(st.permutations(texts))


@pytest.mark.parametrize("shuffle", ["both", "documents", "rows", "none"])
@pytest.mark.parametrize("overlap", [0, 1, 3])
@examples(max_examples=4)
@given(
    texts=corpora(),
    shard_count=st.integers(1, 5),
    choices=st.fixed_dictionaries(
        {
            # Each case begins with the first of every list. The smallest sizes have a test below.
            "seq_length": st.sampled_from(range(12, 2, -1)),
            "batch_size": st.sampled_from([4, 3, 2, 1]),
            "batches_per_chunk": st.sampled_from([5, 4, 3, 2, 1]),
            "seed": st.integers(0, 2**70),
            "min_doc_length": st.sampled_from([0, 12]),
            "partitions": st.integers(1, 7),
            "block_size": st.sampled_from([100 / MIB, 32]),
            "part_size": st.sampled_from([50 / MIB, 32]),
        }
    ),
)
def test_rows_equal_the_reference(
    tmp_path_factory, small, shuffle, overlap, texts, shard_count, choices
):
    choices = small | choices | {"shuffle": shuffle, "overlap": overlap}
    assert_reference_rows(tmp_path_factory.mktemp("rows"), texts, shard_count, choices)


@pytest.mark.parametrize(("shuffle", "overlap"), [("both", 3), ("none", 0), ("rows", 1)])
def test_the_smallest_sizes_give_the_reference_rows(tmp_path, small, shuffle, overlap):
    choices = {"seq_length": 3, "batch_size": 1, "batches_per_chunk": 1, "part_size": 50 / MIB}
    choices |= {"shuffle": shuffle, "overlap": overlap, "block_size": 100 / MIB}
    assert_reference_rows(tmp_path, make_texts(20, longest=12), 1, small | choices)


def assert_reference_rows(folder, texts, shard_count, choices):
    source = write_shards(folder / "in", texts, shard_count)
    settings = pipeline.Settings(input=source, output=folder / "out", **choices)
    manifest = pipeline.build(settings)
    expected = reference.rows(texts, settings)
    assert read_rows(folder / "out") == expected
    assert manifest.content_hash == reference.content_hash(expected)
    assert preshuffle.verify(folder / "out") == manifest


@pytest.mark.parametrize(
    "how",
    [{"workers": 2}, {"workers": 3, "part_size": 0.001}, {"partitions": 2}, {"partitions": 37}],
    ids=str,
)
def test_chunks_are_the_same_bytes_however_the_job_runs(built, shards, settings_for, tmp_path, how):
    pipeline.build(settings_for(**how))
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data") != {}


def test_chunks_are_the_same_bytes_from_any_sharding(built, texts, settings_for, tmp_path):
    dealt = random.Random(1).sample(texts, len(texts))
    write_shard(tmp_path / "in/z/last.jsonl", dealt[:7])
    write_shard(tmp_path / "in/empty.jsonl.zst", [])
    write_shards(tmp_path / "in/a", dealt[7:], 11)
    pipeline.build(settings_for(block_size=0.002))
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data")


def test_workers_that_share_one_shard_keep_its_order(settings_for, tmp_path):
    texts = [text * 12 for text in make_texts(3000)]
    write_shard(tmp_path / "in/one.jsonl.zst", texts)
    settings = settings_for(
        shuffle="none", workers=3, block_size=0.02, seq_length=2048, work_dir=tmp_path / "work"
    )
    manifest = pipeline.build(settings)
    assert len(list((tmp_path / "work").rglob("*of3.receipt"))) == 3
    assert manifest.content_hash == reference.content_hash(reference.rows(texts, settings))
    assert manifest.accounts.documents.records_read == 3000


def test_another_seed_gives_another_order(built, shards, settings_for, tmp_path):
    pipeline.build(settings_for(seed=1235))
    rows, other = read_rows(built), read_rows(tmp_path / "out")
    assert len(rows) == len(other)
    assert not any(a == b for a, b in zip(rows, other, strict=True))


def test_golden_order(settings_for, tmp_path):
    """Format version 1. If this fails, the code is wrong: users' datasets would change."""
    texts = ["one two three", "four", "five six", "seven eight nine ten", "four", "a b c d e f g"]
    write_shard(tmp_path / "in/golden.jsonl", texts)
    manifest = pipeline.build(settings_for(seq_length=3, batch_size=2))
    assert read_rows(tmp_path / "out") == [
        [277, 299, 269, 305],
        [66, 270, 260, 277],
        [305, 0, 23587, 4314],
        [4314, 7457, 3578, 0],
        [767, 1264, 0, 66],
        [12496, 0, 531, 767],
    ]
    assert manifest.content_hash == "16d0660a0986e0377020af8e527daa90"


def test_bos_and_no_eos(shards, texts, settings_for, tmp_path):
    settings = settings_for(bos="<|padding|>", eos="none")
    pipeline.build(settings)
    assert read_rows(tmp_path / "out") == reference.rows(texts, settings, prefix=[1], suffix=[])


def test_ids_past_16_bits_are_stored_whole(settings_for, tmp_path, texts):
    write_shards(tmp_path / "in", texts)
    settings = settings_for(
        tokenizer=download_tokenizer("google-bert/bert-base-multilingual-cased"), eos="[SEP]"
    )
    pipeline.build(settings)
    rows = read_rows(tmp_path / "out")
    assert rows == reference.rows(texts, settings, suffix=[102])
    assert max(map(max, rows)) >= 2**16
    preshuffle.verify(tmp_path / "out")


def test_every_record_and_token_is_accounted_for(settings_for, tmp_path, bert):
    kept = ["one two three four five"] * 5
    dropped = ["", {"text": None}, "ab", "x" * 41, "    \n  "]
    write_shard(tmp_path / "in/a.jsonl", kept + dropped)
    lengths = {"min_doc_length": 2, "max_doc_length": 40}
    accounts = pipeline.build(
        settings_for(tokenizer=bert, eos="[SEP]", seq_length=4, batch_size=3, **lengths)
    ).accounts
    assert (accounts.documents.records_read, accounts.documents.kept) == (10, 5)
    assert accounts.documents.dropped == dict.fromkeys(
        ["empty_text", "no_tokens", "null_text", "too_long", "too_short"], 1
    )
    tokens = accounts.tokens
    assert (tokens.tokens_in, tokens.written, tokens.overlap, tokens.left_over) == (30, 30, 5, 5)


@pytest.mark.parametrize("way", ["parcels", "parts", "writers"])
def test_each_way_of_moving_tokens_gives_the_same_bytes(
    built, shards, settings_for, tmp_path, monkeypatch, way
):
    steps = choose_way(monkeypatch, way)
    pipeline.build(settings_for(block_size=0.004, part_size=0.001))
    assert steps == {"parcels": set(), "parts": {"assemble_part"}, "writers": {"_load"}}[way]
    for folder in "data", "spans":
        assert file_bytes(tmp_path / "out" / folder) == file_bytes(built / folder)


def choose_way(monkeypatch, way, before_reading=lambda files: None):
    """Returns the names of the functions that have gathered tokens."""
    steps = set()

    def reading(files, *arguments):
        steps.add(sys._getframe(2).f_code.co_name)
        before_reading(files)
        return gathering.read_spans(files, *arguments)

    monkeypatch.setattr(assemble, "read_spans", reading)
    monkeypatch.setattr(gathering, "SHORTEST_SPANS", 1)
    if way == "parcels":
        monkeypatch.setattr(workspace, "cache_bytes", lambda *_: 1000)
    if way == "parts":
        monkeypatch.setattr(assemble, "WRITER_THREADS", 0)
    return steps


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can evict a file")
def test_blocks_that_left_the_page_cache_are_back_before_they_are_gathered(
    shards, settings_for, monkeypatch
):
    def evicting(*arguments):
        for file in (files := blocks.cached_files(*arguments)):
            with open(file.path, "rb") as block:
                os.fdatasync(block)
                os.posix_fadvise(block.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return files

    def read_without_the_disk(files):
        from_disk = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        for file in files:
            Path(file.path).read_bytes()
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == from_disk

    monkeypatch.setattr(arrange, "cached_files", evicting)
    steps = choose_way(monkeypatch, "writers", read_without_the_disk)
    pipeline.build(settings_for())
    assert steps


@pytest.mark.parametrize("way", ["parts", "writers"])
@pytest.mark.parametrize("fault", ["cut", "flipped", "decayed", "removed", "rewritten"])
def test_a_block_that_changes_before_it_is_gathered(
    built, shards, settings_for, tmp_path, monkeypatch, way, fault
):
    done = []

    def change(files):
        if not done:
            data = (path := Path(files[0].path)).read_bytes()
            done.append(path.unlink() if fault in ("removed", "rewritten") else None)
            new = {
                "cut": data[:100],
                "flipped": data[::-1],
                "decayed": data[::-1],
                "rewritten": data,
            }
            if fault in new:
                path.write_bytes(new[fault])

    choose_way(monkeypatch, way, change)
    if fault == "decayed":
        monkeypatch.setattr(gathering, "stamp_of", lambda _: "as the file system saw no write")
    else:
        # The read itself must notice, since another build may mend the block before publishing.
        monkeypatch.setattr(finish, "check_blocks", lambda _: None)
    if fault != "rewritten":
        with pytest.raises(preshuffle.DataError, match=r"\.tokens was damaged or removed"):
            pipeline.build(settings_for())
    pipeline.build(settings_for())
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data")
