"""The arguments, the ways to run and the ways to print that several commands have."""

import argparse
import json
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pipeline import flags
from preshuffle.building.settings import ParentSettings, WorkerSettings
from preshuffle.messages import as_line, inert
from preshuffle.options import options

if TYPE_CHECKING:
    from pipeline.driver import Command, Outcome
    from preshuffle.inspecting.tables import Document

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
    add_parent(parser)


def add_parent(parser: flags.Parser) -> None:
    (parent,) = options(ParentSettings)
    parser.add_argument(parent.flag, action="append", default=[], metavar="DIR", help=parent.help)


def add_workers(parser: flags.Parser) -> None:
    (workers,) = (each for each in options(WorkerSettings) if each.name == "workers")
    parser.add_argument(workers.flag, type=workers.convert, metavar="N", help=workers.help)


def print_line(line: str) -> None:
    """Prints one line, even if a name in it holds a line break."""
    print(as_line(line))


def add_tokenizer(parser: flags.Parser) -> None:
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="The tokenizer of a replayed dataset or a bare folder, which has none of its own.",
    )


def add_limit(parser: flags.Parser, what: str) -> None:
    meaning = f"{what}. All are counted. Default: 20."
    parser.add_argument("--limit", type=count, default=20, metavar="N", help=meaning)


def add_json(parser: flags.Parser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the answer as JSON.")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"takes a whole number from 0 up, not {text!r}")
    return int(text)


def utf8(text: str) -> str:
    """Refuses an argument whose bytes no document can hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("is not valid UTF-8") from None
    return text


def print_json(answer: Any) -> None:
    """Prints only ASCII, so that no character of a document can act on a terminal."""
    import msgspec

    print(json.dumps(msgspec.to_builtins(answer)))


def describe(document: "Document") -> str:
    facts = [f"{document.file}:{document.line}" if document.line else document.file or "no file"]
    facts += [f"id {document.id}"] if document.id is not None else []
    facts += [f"source {document.source}"] if document.source else []
    facts += [f"stage {document.stage}"] if document.stage else []
    return ", ".join(facts)
