"""The suite that times twins, diffs and counting."""

import json
import random
import re
import subprocess

from benchmarks import corpora
from benchmarks.bench import PRESHUFFLE
from benchmarks.measure import measure
from preshuffle import Dataset


def _write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def _passages(dataset, count):
    """Takes runs of 13 words, and up to 200 characters, from rows all over the dataset."""
    choose, found = random.Random(0), set()
    while len(found) < count:
        for text in dataset.decode(dataset.batch(choose.randrange(dataset.num_batches))[:200]):
            words = re.findall(r"\S+\s*", text.rpartition("<|endoftext|>")[2])
            words = words[choose.randrange(1, 99) : -1][:13]
            if len(words) == 13 and len(passage := "".join(words).strip()) <= 200:
                found.add(passage)
    return sorted(found)[:count]


def experiments(bench):
    """find with 10,000 phrases, edit with 1,000 texts, and diff, beside the build."""
    mixed, runs = corpora.mixed(bench.home), bench.home / "runs"
    bench.build(mixed, name="base")
    base, choose = runs / "base", random.Random(0)
    phrases = _write(runs / "phrases.jsonl", _passages(Dataset(base), 10_000))
    canaries = [f"The code of locker {n} is {choose.getrandbits(64)}." for n in range(1000)]
    many, one = _write(runs / "many.jsonl", canaries), _write(runs / "one.jsonl", canaries[:1])
    edit = [PRESHUFFLE, "edit", base, "--output"]
    subprocess.run([*edit, bench.fresh("one"), "--insert", one], check=True, capture_output=True)
    build, single, listed, inserted, compared = bench.medians(
        build=lambda: bench.build(mixed),
        single=lambda: measure([PRESHUFFLE, "find", base, "memory barrier"]),
        listed=lambda: measure([PRESHUFFLE, "find", base, "--phrases", phrases, "--json"]),
        inserted=lambda: measure([*edit, bench.fresh("twin"), "--insert", many]),
        compared=lambda: measure(
            ["sh", "-c", '"$@"; [ $? = 1 ]', "", PRESHUFFLE, "diff", base, runs / "one"]
        ),
    )
    if "1 of " not in compared.output or '"matches": 0' in listed.output:
        raise SystemExit("diff missed the changed row, or find missed a passage")
    bench.record("find, one phrase: seconds", single.seconds)
    bench.record("find: 10,000 phrases / one", listed.seconds / single.seconds, at_most=2)
    bench.record("find, 10,000 phrases: peak memory, GB", listed.memory / 1e9, at_most=2)
    bench.record("edit, 1,000 insertions: seconds", inserted.seconds)
    bench.record("edit, 1,000 insertions / build", inserted.seconds / build.seconds, at_most=0.5)
    bench.record("edit: peak memory, GB", inserted.memory / 1e9, at_most=2)
    bench.record("diff, one changed row / build", compared.seconds / build.seconds, at_most=0.1)
