"""Reads a dataset's tables, and checks that they tell the truth about its rows."""

from collections import Counter, defaultdict
from pathlib import Path

import pyarrow.parquet as pq

import preshuffle
from tests import reference
from tests.corpus import read_rows

FOLDERS = {"train": "data", "validation": "validation"}


def table(dataset, folder):
    paths = sorted(Path(dataset, folder).glob("*.parquet"))
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def rows_of(dataset):
    manifest = preshuffle.Dataset(dataset).manifest
    return {
        (split, summary.layout.first_uid + number): row
        for split, summary in manifest.splits.items()
        for number, row in enumerate(read_rows(dataset, FOLDERS[split]))
    }


def document_tokens(dataset, tokenizer, texts):
    """Returns the tokens of each document whose text is among `texts`, by its number."""
    spec = preshuffle.Dataset(dataset).manifest.tokenizer
    known = {reference.halves(text): text for text in texts}
    return {
        row["document"]: [*spec.prefix, *reference.encode(tokenizer, text), *spec.suffix]
        for row in table(dataset, "documents")
        if (text := known.get((row["hash_high"], row["hash_low"]))) is not None
    }


def assert_tables_are_true(dataset, tokenizer, texts):
    manifest, tokens = preshuffle.verify(dataset), document_tokens(dataset, tokenizer, [*texts, ""])
    documents = {row["document"]: row for row in table(dataset, "documents")}
    rebuilt, written = defaultdict(list), Counter()
    for span in table(dataset, "spans"):
        row, document = rebuilt[span["split"], span["uid"]], documents[span["document"]]
        assert (span["position"], span["split"]) == (len(row), document["split"])
        own = tokens[span["document"]]
        row += own[-1:] if not document["file"] else own[span["offset"] :][: span["length"]]
        written[document["source"]] += span["length"] * (span["split"] == "train")
    assert rebuilt == rows_of(dataset)
    counts, kept = manifest.accounts.documents, [d for d in documents.values() if d["split"]]
    assert (counts.listed, counts.kept) == (len(documents), len(kept))
    assert counts.held_out == sum(each["split"] == "validation" for each in kept)
    assert counts.dropped == Counter(d["dropped"] for d in documents.values() if d["dropped"])
    assert manifest.accounts.tokens.tokens_in == sum(each["tokens"] for each in kept)
    assert {name: s.written for name, s in manifest.sources.items() if s.written} == +written
