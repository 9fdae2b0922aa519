"""One run of `tokenize`, from its settings to its closing lines."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.execute import execute, usable_cores
from pipeline.runners import choose_runner
from pipeline.tallies import Facts, account_for
from preshuffle import storage
from preshuffle.building.launch import Order, read_order
from preshuffle.errors import plain_errors
from preshuffle.formats.megatron import megatron_dtype
from preshuffle.interop.tokenize.job import PairJob, launch_pairs, output_prefix, vocabulary_folder
from preshuffle.interop.tokenize.sequences import tokenize_sequences
from preshuffle.interop.tokenize.settings import TokenizeSettings
from preshuffle.messages import amount, counted
from preshuffle.running import publish
from preshuffle.running.handover import Tally, claim, hidden_folder, take_tally


def run_tokenize(settings: TokenizeSettings, beam_args: Sequence[str]) -> Facts | None:
    """Returns None if the job was only written down."""
    hidden = hidden_folder(output_prefix(settings))
    work = [settings.work_dir] if settings.work_dir else []
    places = {"--output-prefix": [settings.output_prefix], "--work-dir": work}
    runner = choose_runner(beam_args, {**places, "--input": settings.input})
    with plain_errors(), claim(hidden), contextlib.ExitStack() as stack:
        job = launch_pairs(settings, local=runner.local, cores=usable_cores(runner.local))
        if runner.local:
            stack.callback(publish.abandon, job)
        order = read_order(job)
        finished = execute(
            runner,
            job,
            lambda root: tokenize_graph(root, job),
            in_process=settings.workers == 1,
            head_start=(tokenize_sequences, order.tasks),
        )
        return list(_summarize(job, order, take_tally(hidden, job))) if finished else None


def tokenize_graph(root: Any, job: PairJob) -> None:
    from transforms.pairs import TokenizeSequences, WritePairs

    root | TokenizeSequences(job) | WritePairs(job)


def _summarize(job: PairJob, order: Order, tally: Tally) -> Iterator[tuple[str, str]]:
    settings, spec = job.pairs, job.tokenizer
    yield from account_for(order, tally, settings.without_effect)
    yield "tokenizer", f"{spec.name} (engine: {spec.engine})"
    ending = f"id {spec.suffix[0]} ends each document" if spec.suffix else None
    yield "EOS", ending or "none; --append-eos would end each document with one"
    if settings.cn_whole_word_segment:
        folder = storage.shown(vocabulary_folder(job.prefix))
        yield "vocabulary", f"{spec.highest_id + 1:,} tokens with the marked forms, in {folder}/"
    yield (
        "output",
        f"{counted(tally.tokens, 'token')} ({megatron_dtype(spec.highest_id).name}) in "
        f"{counted(tally.sequences, 'sequence')}, "
        f"{counted(len(order.shards) if settings.per_shard else 1, 'pair')} "
        f"({settings.data_impl}), {amount(tally.size, 'B')}",
    )
