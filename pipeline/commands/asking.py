"""What the commands that read a finished dataset share."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from pipeline import flags
from preshuffle.building.settings import WorkerSettings
from preshuffle.messages import inert
from preshuffle.options import options

if TYPE_CHECKING:
    from preshuffle.formats.manifest import Manifest
    from preshuffle.inspecting.tables import Document


def add_dataset(parser: flags.Parser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder or URL.")


def add_json(parser: flags.Parser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the answer as JSON.")


def add_workers(parser: flags.Parser) -> None:
    (workers,) = (each for each in options(WorkerSettings) if each.name == "workers")
    parser.add_argument(workers.flag, type=workers.convert, metavar="N", help=workers.help)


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


def open_dataset(name: str) -> "tuple[str, Manifest]":
    from preshuffle import storage
    from preshuffle.formats.manifest import read_manifest

    root = storage.absolute(name)
    return root, read_manifest(root)


def print_json(answer: Any) -> None:
    """Prints only ASCII, so that no character of a document can act on a terminal."""
    import msgspec

    print(json.dumps(msgspec.to_builtins(answer)))


def print_line(line: str) -> None:
    """Prints one line, even if a name in it holds a line break."""
    print(inert(line).replace("\n", r"\n"))


def describe(document: "Document") -> str:
    facts = [f"{document.file}:{document.line}" if document.line else document.file or "no file"]
    facts += [f"id {document.id}"] if document.id is not None else []
    facts += [f"source {document.source}"] if document.source else []
    return ", ".join(facts)
