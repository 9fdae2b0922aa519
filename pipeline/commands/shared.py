"""The arguments, the ways to run and the ways to print that several commands have."""

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pipeline import flags
from preshuffle.building.settings import ParentSettings, WorkerSettings
from preshuffle.messages import as_line, inert
from preshuffle.options import options

if TYPE_CHECKING:
    from pipeline.driver import Command, Outcome

Facts = Iterable[tuple[str, str]]


def print_facts(heading: str, facts: Facts) -> None:
    print_line(heading)
    for label, line in facts:
        print_line(f"  {label:14}{line}")


def run_job(command: "Command[Any]", beam_args: Sequence[str]) -> "tuple[Outcome[Any], str]":
    """Runs a command under a progress display. Returns its outcome, and how long it took."""
    from pipeline.display import show_progress
    from pipeline.driver import run_command

    began = time.monotonic()
    with show_progress() as listener:
        outcome = run_command(command, beam_args, listener)
    if outcome.job and not outcome.run:
        print("The job was written down for a later launch; nothing has run yet.")
    return outcome, f"in {time.monotonic() - began:.1f} s"


def write_dataset(command: "Command[Any]", beam_args: Sequence[str]) -> bool:
    """Runs a command that writes a dataset, then sums the dataset up. Says if it is there now."""
    from pipeline.summary import summarize
    from preshuffle.formats.card import card_advice
    from preshuffle.formats.manifest import read_manifest

    (outcome, took), name = run_job(command, beam_args), command.settings.output
    if outcome.run:
        print_facts(
            f"Built {name} {took}.", summarize(manifest := read_manifest(command.output.url))
        )
        if advice := card_advice(name, manifest):
            print(inert(advice))
    elif not outcome.job:
        manifest = read_manifest(command.output.url)
        print_facts(f"{name} is already built: nothing to do.", summarize(manifest))
    return outcome.run or not outcome.job


def add_dataset(parser: flags.Parser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder or URL.")


def add_run(parser: flags.Parser) -> None:
    """For a command that sees a dataset's earlier stages too."""
    add_dataset(parser)
    (parent,) = options(ParentSettings)
    parser.add_argument(parent.flag, action="append", default=[], metavar="DIR", help=parent.help)


def add_workers(parser: flags.Parser) -> None:
    (workers,) = (each for each in options(WorkerSettings) if each.name == "workers")
    parser.add_argument(workers.flag, type=workers.convert, metavar="N", help=workers.help)


def print_line(line: str) -> None:
    """Prints one line, even if a name in it holds a line break."""
    print(as_line(line))
