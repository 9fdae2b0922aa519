"""The last step of a replay: its manifest."""

from collections.abc import Iterable, Sequence

from preshuffle import storage
from preshuffle.building.finish import conclude, library_versions
from preshuffle.building.write import WrittenChunk
from preshuffle.formats.hashing import add_hashes
from preshuffle.formats.manifest import (
    Accounts,
    DocumentAccounts,
    InputFile,
    Manifest,
    SourceSummary,
    SplitSummary,
    TokenAccounts,
)
from preshuffle.interop.replay.job import Replay
from preshuffle.interop.replay.launch import recorded
from preshuffle.interop.replay.steps import ReplayPlan


def finish_replay(job: Replay, chunks: Iterable[WrittenChunk], plan: ReplayPlan) -> str:
    """Publishes the dataset, and returns its URL."""
    return conclude(job, lambda: _draw_up(job, list(chunks), plan))


def _draw_up(job: Replay, chunks: Sequence[WrittenChunk], plan: ReplayPlan) -> Manifest:
    layout, stream = plan.layouts["train"], job.stream
    train = SplitSummary(
        layout=layout,
        batches=layout.batches,
        tokens=sum(chunk.tokens for chunk in chunks),
        content_hash=add_hashes(chunk.content_hash for chunk in chunks),
        epoch_first_batches=[0],
    )
    source = SourceSummary(
        documents=stream.used_sequences,
        tokens=stream.used_tokens,
        written=train.tokens,
        asked_share=1.0,
        achieved_share=1.0,
        passes=round(stream.rows * stream.stride / stream.used_tokens, 4),
    )
    files = [*job.maps, *(file for chunk in chunks for file in chunk.files)]
    return Manifest(
        build_id=job.run_id,
        content_hash=train.content_hash,
        splits={"train": train},
        accounts=_balance(job, train.tokens),
        sources={"": source},
        settings=recorded(job.settings),
        tokenizer=None,
        libraries=library_versions(),
        files=sorted(files, key=lambda file: file.path),
        inputs=[
            InputFile(
                name=file.name,
                url=storage.shown(file.url),
                size=file.size,
                version=file.version,
                source=file.source,
                checksum=checksum,
            )
            for file, checksum in zip(job.inputs, plan.checksums, strict=True)
        ],
        passed_over=[],
    )


def _balance(job: Replay, written: int) -> Accounts:
    """`written` is counted in the chunks; every other figure comes from the launcher."""
    stream = job.stream
    unused = stream.sequences - stream.used_sequences
    accounts = Accounts(
        documents=DocumentAccounts(
            records_read=stream.sequences,
            split_off=0,
            kept=stream.used_sequences,
            held_out=0,
            dropped={"not_sampled": unused} if unused else {},
            repaired=0,
        ),
        tokens=TokenAccounts(
            tokens_in=stream.used_tokens,
            repeated=stream.tokens - stream.used_tokens,
            overlap=stream.shared,
            written=written,
            left_over=stream.tokens - (stream.rows * job.settings.row_length - stream.shared),
            cut_off=0,
        ),
    )
    accounts.require_balance()
    return accounts
