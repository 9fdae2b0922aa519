"""Add each row's text to a finished dataset, in detokenized/.

The files are those that a build with --detokenized writes. The dataset stays valid if this is
interrupted. Run again, it writes only the files that are missing or damaged.
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import asking
from preshuffle.messages import inert


def add_arguments(parser: flags.Parser) -> None:
    asking.add_dataset(parser)
    asking.add_workers(parser)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    asked = flags.parse(parser, arguments)

    from preshuffle import storage
    from preshuffle.formats.card import card_advice
    from preshuffle.formats.layout import DETOKENIZED_FOLDER
    from preshuffle.inspecting.detokenize import detokenize
    from preshuffle.messages import counted

    root = storage.absolute(asked.dataset)
    manifest, written = detokenize(root, asked.workers)
    folder = storage.shown(storage.join(root, DETOKENIZED_FOLDER))
    if written:
        asking.print_line(f"Wrote {counted(written, 'file')} to {folder}.")
    else:
        asking.print_line(f"{folder} is complete: nothing to do.")
    if advice := card_advice(root, manifest):
        print(inert(advice))
