"""The suites that measure what `--dedup near` costs, and how right it is."""

import json
import random
import re
from collections import Counter, defaultdict

import msgspec

import preshuffle
from benchmarks import corpora
from benchmarks.builds import HERE, datatrove_python
from benchmarks.measure import measure
from tests.reference import jaccard, shingles_of

NEAR = ["--dedup", "near"]
SAMPLED = "linux-doc-6.1", "dict-gcide", "fortunes-zh", "manpages-ru", corpora.KERNEL
# A word, or a character of Chinese.
WORD = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")


def near(bench):
    """The build with and without the option."""
    mixed = corpora.mixed(bench.home)
    usual, run = bench.medians(
        usual=lambda: bench.build(mixed), near=lambda: bench.build(mixed, *NEAR)
    )
    sizes = Counter()
    for file in run.manifest.files:
        sizes[file.path.partition("/")[0]] += file.size
    bench.record("near: seconds", run.seconds)
    bench.record("near: MB of text/s", corpora.text_bytes(mixed) / run.seconds / 1e6)
    bench.record("near / build", run.seconds / usual.seconds, at_most=1.6)
    bench.record("near: peak memory, GB", run.memory / 1e9, at_most=2)
    bench.record("near: dropped", run.manifest.accounts.documents.dropped["near_duplicate"])
    bench.record("near: sketches / chunks, bytes", sizes["sketches"] / sizes["data"])


def changed(text, share, choose):
    """Replaces, adds or removes about that share of the words."""

    def change(word):
        other = f"{choose.getrandbits(24):x}"
        kinds = other, f"{word[0]} {other}", ""
        return f" {choose.choice(kinds)} " if choose.random() < share else word[0]

    return WORD.sub(change, text)


@corpora.made_once
def planted(home, folder):
    """Texts of five kinds with a changed copy each, and chains of small changes."""
    choose, by_source, records = random.Random(0), defaultdict(list), {}
    for line in corpora.read_lines(*corpora.shards_of(corpora.mixed(home))[:15]):
        record = json.loads(line)
        if 200 < len(record["text"]) < 6000:
            by_source[record["meta"]["pile_set_name"]].append(record["text"])
    for source in SAMPLED:
        for number, text in enumerate(by_source[source][:500]):
            records[f"{source}-{number}"] = text
            share = choose.choice([0.003, 0.006, 0.01, 0.02, 0.04, 0.08])
            records[f"{source}-{number}-copy"] = changed(text, share, choose)
    for number, text in enumerate(by_source["python3.11-doc"][:10]):
        for link in range(40):
            records[f"chain-{number}-{link}"] = text = changed(text, 0.01, choose)
    lines = (msgspec.json.encode({"id": n, "text": text}) + b"\n" for n, text in records.items())
    corpora.deal(lines, folder, 2)


def near_quality(bench):
    """Recall and false drops, by exact similarity, beside datatrove's MinHash."""
    sample, theirs = planted(bench.home), bench.fresh("minhash")
    records = map(json.loads, corpora.read_lines(*corpora.shards_of(sample)))
    shingles = {record["id"]: shingles_of(record["text"]) for record in records}
    bench.build(sample, *NEAR, "--id-field", "id", "--batch-size", 8)
    rows = preshuffle.membership(bench.home / "runs/dataset").read_all().to_pylist()
    ids = {row["document"]: shingles[row["id"]] for row in rows}
    named = [jaccard(ids[r["document"]], ids[r["duplicate_of"]]) for r in rows if r["dropped"]]
    bench.record("near: least similarity of a dropped to its kept one", min(named), at_least=0.65)
    _judge(bench, "near", shingles, {row["id"] for row in rows if not row["dropped"]}, 98, 0)
    run = measure([datatrove_python(bench), HERE / "run_minhash.py", sample, theirs])
    lines = (
        line for path in (theirs / "kept").iterdir() for line in path.read_bytes().splitlines()
    )
    _judge(bench, "datatrove", shingles, {json.loads(line)["id"] for line in lines})
    rate = corpora.text_bytes(sample) / float(run.output.split()[-1]) / 1e6
    bench.record("datatrove's signatures: MB of text/s", rate)
    if ours := bench.figures.get("near: MB of text/s"):
        bench.record("near, the whole build / datatrove's signatures", ours / rate, at_least=25)


def _judge(bench, label, shingles, kept, least_recall=None, most_false=None):
    pairs = [(name, name.removesuffix("-copy")) for name in shingles if name.endswith("-copy")]
    for low, high, target in (0.9, 1, least_recall), (0.8, 0.9, None):
        close = [pair for pair in pairs if low <= jaccard(*map(shingles.get, pair)) <= high]
        found = 100 * sum(not kept.issuperset(pair) for pair in close) / len(close)
        bench.record(
            f"{label}: % of {len(close)} copies at {low} to {high}", found, at_least=target
        )
    holders = defaultdict(list)
    for name in kept:
        for shingle in shingles[name]:
            holders[shingle].append(name)
    false = 0
    for own in (shingles[name] for name in shingles.keys() - kept):
        shared = Counter(other for shingle in own for other in holders[shingle])
        false += all(n < 0.65 * (len(own) + len(shingles[each]) - n) for each, n in shared.items())
    bench.record(f"{label}: dropped with no kept text at 0.65", false, at_most=most_false)
    bench.record(f"{label}: kept of 10 chains of 40", sum(name[:6] == "chain-" for name in kept))


@corpora.made_once
def many_copies(home, folder):
    """A page of 300 words, each time with one changed and a number; and short, distinct texts."""
    lines = corpora.read_lines(corpora.shards_of(corpora.prose(home))[0])
    texts = [json.loads(line)["text"] for line in lines if b'"linux-doc-6.1"' in line]
    words, choose = WORD.findall(" ".join(texts)), random.Random(0)
    page = words[5000:5300]
    for name, count in ("copies_few", 10**5), ("copies_many", 10**6):
        with open(folder / f"{name}.txt", "w", encoding="utf-8") as file:
            for number in range(count):
                at = number % len(page)
                print(
                    " ".join([*page[:at], choose.choice(words), *page[at + 1 :]]), number, file=file
                )
    for name, count in ("short_few", 10**6), ("short_many", 10**7):
        with open(folder / f"{name}.txt", "w", encoding="utf-8") as file:
            for number in range(count):
                at = choose.randrange(len(words) - 7)
                print(" ".join(words[at : at + 7]), number, file=file)


def near_extremes(bench):
    """A million near copies of one page, and ten million short documents."""
    folder, flags = many_copies(bench.home), ["--doc-boundary", "line", "--batch-size", 1, *NEAR]
    for label, kind, more in [
        ("a million near copies", "copies", ["--seq-length", 64]),
        ("10 million short documents", "short", ["--batch-size", 64]),
    ]:
        few, many = (
            bench.build(folder / f"{kind}_{n}.txt", *flags, *more) for n in ("few", "many")
        )
        bench.record(f"{label}: seconds", many.seconds)
        bench.record(f"{label} / a tenth of them", many.seconds / few.seconds, at_most=12)
        bench.record(f"{label}: peak memory, GB", many.memory / 1e9, at_most=2)
        bench.record(f"{label}: scratch, GB", many.scratch / 1e9)
        bench.record(f"{label}: kept", many.manifest.accounts.documents.kept)
