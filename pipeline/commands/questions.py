"""The commands that ask a finished dataset what it holds."""

import argparse
import codecs
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pipeline import flags
from pipeline.commands.shared import (
    add_json,
    add_run,
    add_tokenizer,
    count,
    describe,
    print_json,
    print_line,
    utf8,
)
from preshuffle.errors import DataError

if TYPE_CHECKING:
    from preshuffle.formats.stages import Stage
    from preshuffle.inspecting.show import Passage
    from preshuffle.inspecting.trace import Trace, Tracer


def show(parser: flags.Parser, arguments: Sequence[str]) -> None:
    """Print a batch or a row as text, with each document's origin.

    examples:
      preshuffle show out/ --batch 41000
      preshuffle show out/ --uid 7 --json

    Each span of a row has a heading, and its text follows behind a bar. Batches, rows and token
    positions count from 0.
    """
    add_run(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--batch", type=int, metavar="N", help="All rows with this batch_idx.")
    which.add_argument("--uid", type=int, metavar="N", help="One row.")
    parser.add_argument(
        "--split", choices=["train", "validation"], default="train", help="Default: train."
    )
    add_tokenizer(parser)
    add_json(parser)
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.opening import Opened
    from preshuffle.inspecting.show import show_batch, show_rows

    opened = Opened.at(asked.dataset, asked.parent, asked.tokenizer)
    if asked.uid is None:
        rows = show_batch(opened, asked.split, asked.batch)
    else:
        rows = show_rows(opened, asked.split, [asked.uid])
    if asked.json:
        print_json(rows)
        return
    for row in rows:
        print_line(f"{row.split} batch {row.batch_idx}, uid {row.uid}")
        for span in row.spans:
            print_line(f"  {_heading(span)}")
            text = " ".join(map(str, span.token_ids or [])) if span.text is None else span.text
            for line in text.split("\n"):
                print_line(f"  | {line}")
        print()


def _heading(span: "Passage") -> str:
    heading = f"positions {span.position}-{span.position + span.length - 1}"
    if span.origin is None or span.offset is None:
        return heading + (", as ids: name its --tokenizer for text" if span.text is None else "")
    heading += f": {describe(span.origin)}"
    if span.length < span.origin.tokens:
        last = span.offset + span.length - 1
        heading += f", tokens {span.offset}-{last} of {span.origin.tokens}"
    return heading + (f", epoch {span.epoch}" if span.epoch else "")


def trace(parser: flags.Parser, arguments: Sequence[str]) -> None:
    """List every batch and row that holds a document, or say why it was dropped.

    examples:
      preshuffle trace out/ --line 00.jsonl.zst:17
      preshuffle trace out/ --id https://example.org/page
      preshuffle trace out/ --text "The whole document."

    For a part of a document, use `preshuffle find`. Exits with 1 if the build read no such record.
    """
    add_run(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    for flag, metavar, meaning in [
        ("--id", "X", "The value of the build's --id-field."),
        ("--line", "FILE:N", "A shard, and the line or row where the record starts, from 1."),
        ("--text", "TEXT", "The whole document, exactly."),
    ]:
        which.add_argument(
            flag, type=str if flag == "--line" else utf8, metavar=metavar, help=meaning
        )
    which.add_argument("--text-file", metavar="FILE", help="The same, from a file.")
    add_json(parser)
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.trace import Tracer

    traces, otherwise = _ask(Tracer(run := _open_run(asked)), asked)
    if asked.json:
        print_json(traces)
    else:
        for line in _lines(traces, bool(run[-1].manifest.edit)):
            print_line(line)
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
        saved = storage.read_any(asked.text_file)
        texts = [saved, saved.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")]
    pairs = "; those of a .bin have no text, only a --line" if tracer.has_pairs else ""
    return tracer.by_text(*texts), (
        f"no document has exactly this text{pairs}; `preshuffle find` looks for a part of one"
    )


def _lines(traces: "list[Trace]", twin: bool) -> Iterator[str]:
    for trace in traces:
        origin = trace.origin
        yield describe(origin) + (f", {origin.tokens:,} tokens" if origin.tokens else "")
        if trace.original:
            near = f", with similarity {trace.similarity:.3f}" * (origin.dropped != "duplicate")
            yield f"  dropped as {origin.dropped} of {describe(trace.original)}{near}"
        elif origin.dropped:
            yield f"  dropped as {origin.dropped}" + (f": {origin.detail}" if origin.detail else "")
        elif not trace.spans and origin.stage:
            yield f"  kept for the {origin.split} split, but in no row of this run"
        elif not trace.spans:
            yield (
                "  kept, but in no row: it was left over after the last batch"
                + ", or displaced" * twin
            )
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


def report(parser: flags.Parser, arguments: Sequence[str]) -> None:
    """Write a page that shows what went into a dataset.

    It has the way from records read to tokens written, the documents' lengths, the mix of sources
    over training, and sample rows. It is one HTML file, without scripts, and loads nothing.
    """
    add_run(parser)
    parser.add_argument(
        "--output",
        default="report.html",
        metavar="FILE",
        help="Default: report.html. Only an earlier report is replaced.",
    )
    parser.add_argument(
        "--samples",
        type=count,
        default=3,
        metavar="N",
        help="Rows to show, evenly spread. With 0, the page holds no document's text. Default: 3.",
    )
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.report import write_report

    write_report(_open_run(asked), asked.output, asked.samples)
    print_line(f"Wrote {asked.output}.")


def _open_run(asked: argparse.Namespace) -> "list[Stage]":
    from preshuffle.formats.stages import read_run

    return read_run(asked.dataset, asked.parent)
