"""List every batch and row that holds a document, or say why it was dropped.

examples:
  preshuffle trace out/ --line 00.jsonl.zst:17
  preshuffle trace out/ --id https://example.org/page
  preshuffle trace out/ --text "The whole document."

For a part of a document, use `preshuffle find`. Exits with 1 if the build read no such record.
"""

import argparse
import codecs
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pipeline import flags
from pipeline.commands import asking
from preshuffle.errors import DataError

if TYPE_CHECKING:
    from preshuffle.inspecting.trace import Trace, Tracer


def add_arguments(parser: flags.Parser) -> None:
    asking.add_dataset(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    for flag, metavar, meaning in [
        ("--id", "X", "The value of the build's --id-field."),
        ("--line", "FILE:N", "A shard, and the line or row where the record starts, from 1."),
        ("--text", "TEXT", "The whole document, exactly."),
    ]:
        which.add_argument(flag, type=asking.utf8, metavar=metavar, help=meaning)
    which.add_argument("--text-file", metavar="FILE", help="The same, from a file.")
    asking.add_json(parser)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.trace import Tracer

    traces, otherwise = _ask(Tracer(*asking.open_dataset(asked.dataset)), asked)
    if asked.json:
        asking.print_json(traces)
    else:
        for line in _lines(traces):
            asking.print_line(line)
    if not traces:
        raise DataError(otherwise)


def _ask(tracer: "Tracer", asked: argparse.Namespace) -> "tuple[list[Trace], str]":
    """Returns the answer, and what to say if it is empty."""
    from preshuffle import storage

    if asked.id is not None:
        return tracer.by_id(asked.id), (
            f"no record has the id {asked.id!r}; one that was empty or unreadable has only a --line"
        )
    if asked.line is not None:
        return tracer.by_line(asked.line), f"no record starts at {asked.line}"
    if asked.text is not None:
        texts = [asked.text.encode()]
    else:
        saved = storage.read(asked.text_file)
        texts = [saved, saved.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")]
    pairs = "; those of a .bin have no text, only a --line" if tracer.has_pairs else ""
    return tracer.by_text(*texts), (
        f"no document has exactly this text{pairs}; `preshuffle find` looks for a part of one"
    )


def _lines(traces: "list[Trace]") -> Iterator[str]:
    origins = {trace.origin.document: trace.origin for trace in traces}
    for trace in traces:
        origin = trace.origin
        yield asking.describe(origin) + (f", {origin.tokens:,} tokens" if origin.tokens else "")
        if trace.duplicate_of is not None:
            yield f"  dropped as duplicate of {asking.describe(origins[trace.duplicate_of])}"
        elif origin.dropped:
            yield f"  dropped as {origin.dropped}" + (f": {origin.detail}" if origin.detail else "")
        elif not trace.spans:
            yield "  kept, but in no row: it was left over after the last whole batch"
        elif trace.first_step is None:
            yield "  held out for validation: no checkpoint has seen it"
        else:
            yield (
                f"  first seen by checkpoint {trace.first_checkpoint} "
                f"(by any from step {trace.first_step} on)"
            )
        for span in trace.spans:
            yield (
                f"  {span.split} batch {span.batch_idx}, uid {span.uid}, positions "
                f"{span.position}-{span.position + span.length - 1}: its tokens "
                f"{span.offset}-{span.offset + span.length - 1}, epoch {span.epoch}"
            )
