"""The lines that close a build."""

from collections.abc import Iterator

from preshuffle._format.manifest import Manifest
from preshuffle._terminal import amount

_MOST_NAMES = 5
_MOST_SOURCES = 25


def summarize(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yields a label and a line for each thing worth knowing about a dataset."""
    documents, tokens = manifest.accounts.documents, manifest.accounts.tokens
    size = amount(sum(file.size for file in manifest.inputs), "B")
    yield "input", f"{counted(len(manifest.inputs), 'shard')}, {size}"
    if manifest.passed_over:
        more = len(manifest.passed_over) - _MOST_NAMES
        names = ", ".join(manifest.passed_over[:_MOST_NAMES])
        yield "passed over", names + (f" and {more:,} more" if more > 0 else "")
    counts = {"read": documents.records_read, "split off": documents.split_off}
    counts |= {"kept": documents.kept, "of them held out": documents.held_out}
    counts |= {"repaired": documents.repaired}
    counts |= {f"dropped as {reason}": count for reason, count in documents.dropped.items()}
    yield "documents", _listed(counts)
    counts = {"in": tokens.tokens_in, "repeated": tokens.repeated, "written": tokens.written}
    yield "tokens", _listed(counts | {"left over": tokens.left_over, "cut off": tokens.cut_off})
    if len(manifest.sources) > 1:
        largest = sorted(manifest.sources.items(), key=lambda each: -each[1].written)
        for rank, (name, source) in enumerate(largest[:_MOST_SOURCES]):
            facts = f"{source.achieved_share:6.1%} of tokens, {source.passes:.2f} passes"
            yield "" if rank else "sources", f"{facts}: {name or '(unnamed)'}"
    if manifest.tokenizer:
        yield "tokenizer", f"{manifest.tokenizer.name} (engine: {manifest.tokenizer.engine})"
    sizes = {file.path: file.size for file in manifest.files}
    for split, summary in manifest.splits.items():
        layout = summary.layout
        yield (
            split,
            f"{counted(summary.batches, 'batch', 'batches')} of {layout.batch_size:,} x "
            f"{'up to ' * layout.short_rows}"
            f"{layout.row_length:,} tokens in {counted(layout.chunk_count, 'chunk')}, "
            f"{counted(len(summary.epoch_first_batches), 'epoch')}, "
            f"{amount(sum(sizes[chunk.path] for chunk in layout.chunks()), 'B')}",
        )
    yield "content hash", manifest.content_hash


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
