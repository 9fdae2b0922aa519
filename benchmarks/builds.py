"""The suites that time `preshuffle build`."""

import functools
import json
import random
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import corpora
from benchmarks.bench import TOKENIZER
from benchmarks.measure import measure

HERE = Path(__file__).parent
DATATROVE = ["datatrove[io]==0.10.1", "tokenizers<0.24", "orjson", "regex", "zstandard"]
# What its MinHash imports.
DATATROVE += ["spacy", "xxhash<4", "nltk"]
OTHER_TOKENIZERS = {
    "SmolLM2": ["--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    "BERT": ["--tokenizer", "google-bert/bert-base-uncased", "--eos", "[SEP]"],
}


def _record_build(bench, label, run):
    tokens = run.manifest.accounts.tokens
    bench.record(f"{label}: seconds", run.seconds)
    bench.record(f"{label}: million tokens/s", tokens.tokens_in / run.seconds / 1e6)
    bench.record(f"{label}: peak memory, GB", run.memory / 1e9, at_most=1.5)
    _record_scratch(bench, label, run)
    for stage, seconds in _stages(run).items():
        bench.record(f"{label}: {stage}, seconds", seconds)


def _record_scratch(bench, label, run):
    raw_bytes = 2 * run.manifest.accounts.tokens.tokens_in
    bench.record(f"{label}: scratch / token bytes", run.scratch / raw_bytes, at_most=1.6)


def _stages(run):
    found = re.findall(r"^(.+): 100%.* took ([\d.]+) s", run.output, re.MULTILINE)
    return {stage.lower(): float(seconds) for stage, seconds in found}


@corpora.made_once
def one_plain_shard(home, folder):
    with open(folder / "all.jsonl", "wb") as file:
        for shard in corpora.shards_of(corpora.mixed(home)):
            file.writelines(corpora.read_lines(shard))


def floor(bench):
    """The default build beside the bare library calls, and beside the rival."""
    mixed, rows = corpora.mixed(bench.home), bench.home / "rival.parquet"
    bare, usual, rival = bench.medians(
        bare=lambda: measure([sys.executable, HERE / "floor.py", mixed, TOKENIZER]),
        usual=lambda: bench.build(mixed),
        rival=lambda: measure([sys.executable, HERE / "rival.py", mixed, TOKENIZER, rows]),
    )
    rows.unlink()
    if int(rival.output.split()[-1]) != usual.manifest.splits["train"].batches:
        raise SystemExit("the rival wrote another number of batches")
    bench.record("floor: seconds", bare.seconds)
    _record_build(bench, "build", usual)
    bench.record("build: MB of text/s", corpora.text_bytes(mixed) / usual.seconds / 1e6)
    bench.record("build / floor", usual.seconds / bare.seconds, at_most=1.3)
    bench.record("rival: seconds", rival.seconds)
    bench.record("rival: peak memory, GB", rival.memory / 1e9)
    bench.record("rival / build", rival.seconds / usual.seconds, at_least=1.35)


def shapes(bench):
    """The same text in one shard, compressed and plain, and in many small files."""
    kinds = corpora.mixed, corpora.one_shard, one_plain_shard, corpora.small_files
    builds = {kind.__name__: functools.partial(bench.build, kind(bench.home)) for kind in kinds}
    usual, single, plain, many = runs = bench.medians(**builds)
    if len({run.manifest.content_hash for run in runs}) != 1:
        raise SystemExit("the same text in other shards gave other rows")
    bench.record("one plain shard / 30 shards", plain.seconds / usual.seconds, at_most=1.3)
    bench.record("one shard / 30 shards", single.seconds / usual.seconds, at_most=1.3)
    bench.record("20,000 files / 30 shards", many.seconds / usual.seconds, at_most=1.5)


def workers(bench):
    """The pool beside Beam's own ways to use all cores, and the scratch of a larger pool."""
    mixed = corpora.mixed(bench.home)
    pool, processes, threads = bench.medians(
        pool=lambda: bench.build(mixed),
        processes=lambda: bench.build(mixed, "--direct_running_mode=multi_processing"),
        threads=lambda: bench.build(mixed, "--direct_running_mode=multi_threading"),
    )
    eight = bench.build(mixed, "--workers", 8)
    if len({run.manifest.content_hash for run in (pool, processes, threads, eight)}) != 1:
        raise SystemExit("other workers gave other rows")
    _record_scratch(bench, "8 workers", eight)
    bench.record("multi_processing / the pool", processes.seconds / pool.seconds, at_least=1)
    bench.record("multi_threading / the pool", threads.seconds / pool.seconds, at_least=1)


def own_pipeline(bench):
    """The four transforms with a user's function between them, beside the command."""
    mixed, script = corpora.mixed(bench.home), [sys.executable, HERE / "own_pipeline.py"]
    (usual,) = bench.medians(usual=lambda: bench.build(mixed))
    (own,) = bench.medians(own=lambda: measure([*script, mixed, bench.fresh("own")]))
    if usual.manifest.content_hash not in own.output:
        raise SystemExit("the four transforms gave other rows")
    bench.record("four transforms and a map / build", own.seconds / usual.seconds)
    bench.record("four transforms and a map: peak memory, GB", own.memory / 1e9, at_most=2)


def reseed(bench):
    """A second seed from a kept work folder."""
    mixed, work = corpora.mixed(bench.home), bench.home / "runs/work"
    first, second = bench.medians(
        first=lambda: bench.build(mixed, "--work-dir", bench.fresh(work.name)),
        second=lambda: bench.build(mixed, "--work-dir", work, "--seed", 1),
    )
    bench.record("new seed / first build", second.seconds / first.seconds, at_most=0.35)


def startup(bench):
    """A build of 1.5 MB beside importing Beam."""
    megabyte = corpora.megabyte(bench.home)
    beam, small = bench.medians(
        beam=lambda: measure([sys.executable, "-c", "import apache_beam"]),
        small=lambda: bench.build(megabyte, "--batch-size", 8),
    )
    bench.record("1.5 MB: seconds", small.seconds)
    bench.record("1.5 MB / importing Beam", small.seconds / beam.seconds, at_most=2.5)


def tenfold(bench):
    """Ten times the text, which fills a chunk of 1,000 batches, beside the floor."""
    large, work = corpora.tenfold(bench.home), bench.fresh("work")
    bare, run = bench.medians(
        bare=lambda: measure([sys.executable, HERE / "floor.py", large, TOKENIZER]),
        run=lambda: bench.build(large),
    )
    first = bench.build(large, "--work-dir", work)
    again = bench.build(large, "--work-dir", work, "--seed", 1)
    bench.record("tenfold, floor: seconds", bare.seconds)
    _record_build(bench, "tenfold", run)
    bench.record("tenfold / floor", run.seconds / bare.seconds, at_most=1.25)
    bench.record("tenfold: new seed / first build", again.seconds / first.seconds, at_most=0.35)


def _compare_engines(bench, label, corpus, *flags, at_least=None):
    (fast,) = bench.medians(fast=lambda: bench.build(corpus, *flags))
    slow = bench.build(corpus, *flags, "--tokenizer-engine", "reference")
    if fast.manifest.content_hash != slow.manifest.content_hash:
        raise SystemExit(f"{label}: the engines gave different ids")
    bench.record(f"{label}: seconds", fast.seconds)
    bench.record(f"{label}, reference engine: seconds", slow.seconds)
    bench.record(f"{label}: reference / fast", slow.seconds / fast.seconds, at_least=at_least)
    return fast.manifest


def prose(bench):
    """The fast engines beside the reference on prose, where start-up is much of a fast build."""
    corpus = corpora.prose(bench.home)
    manifest = _compare_engines(bench, "Pythia, prose", corpus)
    size = sum(file.size for file in manifest.files if file.path.startswith("data/"))
    bench.record(
        "prose: output bytes per token", size / manifest.accounts.tokens.written, at_most=1.4
    )
    for label, flags in OTHER_TOKENIZERS.items():
        _compare_engines(bench, f"{label}, prose", corpus, *flags)


def engines(bench):
    """The second engine beside the reference, on a third of the mixed corpus."""
    third = corpora.mixed(bench.home), "--file-numbers", "0-9"
    for label, flags in OTHER_TOKENIZERS.items():
        _compare_engines(bench, label, *third, *flags, at_least=6)


@corpora.made_once
def long_documents(home, folder):
    """100 MB of prose as one document, and 8 MB each of spaces and of one letter."""
    lines = corpora.read_lines(*corpora.shards_of(corpora.prose(home)))
    book = "\n\n".join(json.loads(line)["text"] for line in lines).encode()[: 10**8]
    texts = [book.decode(errors="ignore"), f"a{' ' * 8 * 10**6}z", "a" * 8 * 10**6]
    corpora.deal(corpora.as_lines("long", texts), folder, 1)


def extremes(bench):
    """Documents of extreme length."""
    run = bench.build(long_documents(bench.home))
    bench.record("long documents: seconds", run.seconds)
    bench.record("long documents: peak memory, GB", run.memory / 1e9, at_most=3)


@corpora.made_once
def single_words(home, folder):
    """The words of the prose, each a document: so some are copies of one text by the thousand."""
    lines = corpora.read_lines(*corpora.shards_of(corpora.prose(home)))
    words = [word for line in lines for word in json.loads(line)["text"].split()]
    words = random.Random(0).choices(words, k=10**7)
    for name, some in ("million", words[: 10**6]), ("ten_million", words), ("one", ["a"] * 10**7):
        (folder / f"{name}.txt").write_text("\n".join(some), "utf-8")


def tiny_documents(bench):
    """Documents of one word."""
    folder, flags = single_words(bench.home), ["--doc-boundary", "line", "--batch-size", 64]
    few, many = bench.medians(
        few=lambda: bench.build(folder / "million.txt", *flags),
        many=lambda: bench.build(folder / "ten_million.txt", *flags),
    )
    same = bench.build(folder / "one.txt", *flags)
    bench.record("10 million words: seconds", many.seconds)
    bench.record("10 million words / 1 million", many.seconds / few.seconds, at_most=11)
    for label, run in ("10 million words", many), ("one word 10 million times", same):
        bench.record(f"{label}: largest process, GB", run.largest_process / 1e9, at_most=1)


def datatrove_python(bench):
    """Installs datatrove in an environment of its own, and returns that one's Python."""
    environment = bench.home / "datatrove"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, environment], check=True)
    install = [*uv, "pip", "install", "--compile-bytecode", "-p", environment, *DATATROVE]
    subprocess.run(install, check=True)
    return environment / "bin/python"


def _run_datatrove(bench, corpus):
    script = [datatrove_python(bench), HERE / "run_datatrove.py"]
    return measure([*script, corpus, TOKENIZER, bench.fresh("datatrove")])


def datatrove(bench):
    """datatrove on the same corpus, tokenizer and cores; on prose, also our reference engine."""
    mixed, small = corpora.mixed(bench.home), corpora.prose(bench.home)
    (ours,) = bench.medians(ours=lambda: bench.build(mixed))
    theirs = _run_datatrove(bench, mixed)
    bench.record("datatrove: seconds", theirs.seconds)
    bench.record("datatrove: peak memory, GB", theirs.memory / 1e9)
    bench.record("datatrove / build", theirs.seconds / ours.seconds, at_least=20)
    ours, theirs = (
        bench.build(small, "--tokenizer-engine", "reference"),
        _run_datatrove(bench, small),
    )
    bench.record(
        "datatrove / build with the reference engine, prose", theirs.seconds / ours.seconds
    )
