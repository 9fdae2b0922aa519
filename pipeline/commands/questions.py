"""The commands that ask a finished dataset what it holds."""

import argparse
import codecs
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pipeline import flags
from pipeline.commands.shared import (
    add_run,
    add_workers,
    print_line,
)
from preshuffle.errors import DataError

if TYPE_CHECKING:
    from preshuffle.formats.stages import Stage
    from preshuffle.inspecting.show import Passage
    from preshuffle.inspecting.tables import Document
    from preshuffle.inspecting.trace import Trace, Tracer

_MOST_BATCHES = 200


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
    _add_json(parser)
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.show import show_batch, show_rows

    run = _open_run(asked)
    if asked.uid is None:
        rows = show_batch(run, asked.split, asked.batch)
    else:
        rows = show_rows(run, asked.split, [asked.uid])
    if asked.json:
        _print_json(rows)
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
        return heading + (", as ids: the dataset has no tokenizer" if span.text is None else "")
    heading += f": {_describe(span.origin)}"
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
            flag, type=str if flag == "--line" else _utf8, metavar=metavar, help=meaning
        )
    which.add_argument("--text-file", metavar="FILE", help="The same, from a file.")
    _add_json(parser)
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.trace import Tracer

    traces, otherwise = _ask(Tracer(_open_run(asked)), asked)
    if asked.json:
        _print_json(traces)
    else:
        for line in _lines(traces):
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


def _lines(traces: "list[Trace]") -> Iterator[str]:
    for trace in traces:
        origin = trace.origin
        yield _describe(origin) + (f", {origin.tokens:,} tokens" if origin.tokens else "")
        if trace.original:
            near = f", with similarity {trace.similarity:.3f}" * (origin.dropped != "duplicate")
            yield f"  dropped as {origin.dropped} of {_describe(trace.original)}{near}"
        elif origin.dropped:
            yield f"  dropped as {origin.dropped}" + (f": {origin.detail}" if origin.detail else "")
        elif not trace.spans and origin.stage:
            yield f"  kept for the {origin.split} split, but in no row of this run"
        elif not trace.spans:
            yield "  kept, but in no row: it was left over after the last batch"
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


def find(parser: flags.Parser, arguments: Sequence[str]) -> None:
    """List the batches that hold a phrase.

    examples:
      preshuffle find out/ "to be or not to be"
      preshuffle find out/ "canary string" --ignore-case --json

    Every row is decoded and searched, so the phrase is found however it was tokenized. A phrase
    that the end of a row cuts in two is not found: no row holds it, and its halves are usually in
    different batches. Try a shorter phrase, or `preshuffle trace` for a whole document.
    """
    add_run(parser)
    parser.add_argument("phrase", type=_utf8, metavar="PHRASE", help="Plain text.")
    parser.add_argument("--ignore-case", action="store_true", help="Let a match A.")
    parser.add_argument(
        "--limit",
        type=_count,
        default=20,
        metavar="N",
        help="Rows to list with an excerpt. All are counted. Default: 20.",
    )
    add_workers(parser)
    _add_json(parser)
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.find import find
    from preshuffle.inspecting.sweep import choose_workers
    from preshuffle.messages import counted

    run = _open_run(asked)
    workers = choose_workers(run, asked.workers)
    found = find(
        run,
        asked.phrase,
        ignore_case=asked.ignore_case,
        limit=asked.limit,
        workers=workers,
    )
    if asked.json:
        _print_json(found)
        return
    for hit in found.hits:
        origin = f": {_describe(hit.origin)}" if hit.origin else ""
        print_line(
            f"{hit.split} batch {hit.batch_idx}, uid {hit.uid}, position {hit.position}{origin}"
        )
        print_line(f"  | {hit.excerpt}")
    listed = f", the first {len(found.hits):,} listed" if 0 < len(found.hits) < found.rows else ""
    print_line(
        f"{counted(found.matches, 'match', 'matches')} in {counted(found.rows, 'row')}{listed}. "
        "A phrase that the end of a row cuts in two is not found."
    )
    for split, batches in found.batches.items():
        more = len(batches) - _MOST_BATCHES
        rest = f" and {more:,} more, which --json lists" if more > 0 else ""
        print_line(f"{split} batches: {' '.join(map(str, batches[:_MOST_BATCHES]))}{rest}")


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
        type=_count,
        default=3,
        metavar="N",
        help="Rows to show, evenly spread. With 0, the page holds no document's text. Default: 3.",
    )
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.report import write_report

    write_report(_open_run(asked), asked.output, asked.samples)
    print_line(f"Wrote {asked.output}.")


def _add_json(parser: flags.Parser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the answer as JSON.")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"takes a whole number from 0 up, not {text!r}")
    return int(text)


def _utf8(text: str) -> str:
    """Refuses an argument whose bytes no document can hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("is not valid UTF-8") from None
    return text


def _open_run(asked: argparse.Namespace) -> "list[Stage]":
    from preshuffle.formats.stages import read_run

    return read_run(asked.dataset, asked.parent)


def _print_json(answer: Any) -> None:
    """Prints only ASCII, so that no character of a document can act on a terminal."""
    import msgspec

    print(json.dumps(msgspec.to_builtins(answer)))


def _describe(document: "Document") -> str:
    facts = [f"{document.file}:{document.line}" if document.line else document.file or "no file"]
    facts += [f"id {document.id}"] if document.id is not None else []
    facts += [f"source {document.source}"] if document.source else []
    facts += [f"stage {document.stage}"] if document.stage else []
    return ", ".join(facts)
