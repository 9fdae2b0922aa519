"""One run of `convert`, from its settings to its closing lines."""

import contextlib
from collections.abc import Sequence
from typing import Any

from pipeline.execute import execute, usable_cores
from pipeline.runners import choose_runner
from pipeline.tallies import Facts, account_for
from preshuffle import storage
from preshuffle.building.launch import read_order
from preshuffle.errors import plain_errors
from preshuffle.formats.layout import SCRATCH_FOLDER
from preshuffle.interop.convert.job import ConvertJob, launch_conversion, output_url
from preshuffle.interop.convert.read import read_task
from preshuffle.interop.convert.settings import ConvertSettings
from preshuffle.messages import amount, counted
from preshuffle.running.handover import claim, hidden_folder, take_tally


def run_convert(settings: ConvertSettings, beam_args: Sequence[str]) -> Facts | None:
    """Returns None if the job was only written down."""
    hidden = hidden_folder(output_url(settings))
    runner = choose_runner(beam_args, {"--output": [settings.output], "--input": settings.input})
    with plain_errors(), claim(hidden), contextlib.ExitStack() as stack:
        job = launch_conversion(settings, local=runner.local, cores=usable_cores(runner.local))
        if runner.local:
            # Nothing that a failed conversion leaves is of use to the next.
            stack.callback(storage.remove_tree, storage.join(hidden, SCRATCH_FOLDER))
            stack.callback(storage.remove_tree, job.runs)
        order = read_order(job)
        if not execute(
            runner,
            job,
            lambda root: convert_graph(root, job),
            in_process=settings.workers == 1,
            head_start=(read_task, order.tasks),
        ):
            return None
        tally = take_tally(hidden, job)
    files = f"{counted(len(order.shards), 'file')} in " if settings.no_merge else ""
    return [
        *account_for(order, tally, [] if settings.log_interval is None else ["--log-interval"]),
        (
            "order",
            f"shuffled with seed {settings.seed}" if settings.shuffles else "as in the input",
        ),
        ("output", f"{files}{storage.shown(job.output)}, {amount(tally.size, 'B')}"),
    ]


def convert_graph(root: Any, job: ConvertJob) -> None:
    from transforms.lines import ConvertShards

    root | ConvertShards(job)
