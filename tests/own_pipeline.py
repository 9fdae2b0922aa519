"""What the tests of a user's own pipeline share, on this machine and on Flink."""

from tests.corpus import make_texts
from transforms import FilterDocuments, ReadShards, SplitDocuments, TokenizeDocuments, WriteDataset


def varied_records():
    """Records with sources, ids and scores: some copies, an empty one and one without text."""
    texts = make_texts(300)
    records = [
        {"text": text, "id": n, "meta": {"set": "ab"[n % 2], "score": n % 10 / 10}}
        for n, text in enumerate([*texts, *texts[:20], ""])
    ]
    return [*records[:50], {"body": "x"}, *records[50:]]


def in_a_row(root, job, *steps):
    documents = root | ReadShards(job) | SplitDocuments(job) | FilterDocuments(job)
    for step in steps:
        documents |= step
    return documents | TokenizeDocuments(job) | WriteDataset(job)


def counters(result):
    """Returns our counters, each added up over the steps, without those that show progress."""
    totals = {}
    for each in result.metrics().query()["counters"]:
        namespace, name = each.key.metric.namespace, each.key.metric.name
        if namespace == "preshuffle" and not name.endswith("_done"):
            totals[name] = totals.get(name, 0) + each.result
    return totals


def accounts_as_counters(manifest):
    documents = manifest.accounts.documents
    return {f"dropped_{reason}": count for reason, count in documents.dropped.items()} | {
        "documents_read": documents.records_read,
        "documents_kept": documents.kept,
        "tokens_written": manifest.accounts.tokens.written,
    }
