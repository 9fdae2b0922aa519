"""The lines that close a build."""

from collections.abc import Iterator

from preshuffle.formats.manifest import Manifest
from preshuffle.messages import amount, counted

_MOST_NAMES = 5
_MOST_SOURCES = 25
_NOTABLE_MISS = 0.005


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
    yield from source_facts({n: (s.achieved_share, s.passes) for n, s in manifest.sources.items()})
    for name, source in manifest.sources.items():
        mixed = manifest.settings.get("weight") or manifest.settings.get("repeat")
        if mixed and abs(source.achieved_share - source.asked_share) > _NOTABLE_MISS:
            shares = f"{source.achieved_share:.1%} of the tokens, not {source.asked_share:.1%}"
            yield (
                "warning",
                f"{name} has {shares}: the run is short for whole documents and batches",
            )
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


def source_facts(sources: dict[str, tuple[float, float]]) -> list[tuple[str, str]]:
    """Lists the largest of several sources, given the share and the passes of each."""
    largest = sorted(sources.items(), key=lambda each: -each[1][0])[:_MOST_SOURCES]
    lines = [
        f"{share:6.1%} of tokens, {passes:.2f} passes: {name or '(unnamed)'}"
        for name, (share, passes) in largest
    ]
    return [("" if rank else "sources", line) for rank, line in enumerate(lines) if len(lines) > 1]


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
