"""Print a batch or a row as text, with each document's origin.

examples:
  preshuffle show out/ --batch 41000
  preshuffle show out/ --uid 7 --json

Each span of a row has a heading, and its text follows behind a bar. Batches, rows and token
positions count from 0.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline import flags
from pipeline.commands import asking
from pipeline.commands.asking import print_line

if TYPE_CHECKING:
    from preshuffle.inspecting.show import Passage


def add_arguments(parser: flags.Parser) -> None:
    asking.add_dataset(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--batch", type=int, metavar="N", help="All rows with this batch_idx.")
    which.add_argument("--uid", type=int, metavar="N", help="One row.")
    parser.add_argument(
        "--split", choices=["train", "validation"], default="train", help="Default: train."
    )
    asking.add_json(parser)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.show import show_batch, show_rows

    root, manifest = asking.open_dataset(asked.dataset)
    if asked.uid is None:
        rows = show_batch(root, manifest, asked.split, asked.batch)
    else:
        rows = show_rows(root, manifest, asked.split, [asked.uid])
    if asked.json:
        asking.print_json(rows)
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
    heading += f": {asking.describe(span.origin)}"
    if span.length < span.origin.tokens:
        last = span.offset + span.length - 1
        heading += f", tokens {span.offset}-{last} of {span.origin.tokens}"
    return heading + (f", epoch {span.epoch}" if span.epoch else "")
