"""Add each row's text to a finished dataset, in detokenized/.

The files are those that a build with --detokenized writes. The dataset stays valid if this is
interrupted. Run again, it writes only the files that are missing or damaged.
"""

from collections.abc import Sequence

from pipeline import _flags
from pipeline._commands import _asking
from preshuffle._terminal import inert


def add_arguments(parser: _flags.Parser) -> None:
    _asking.add_dataset(parser)
    _asking.add_workers(parser)


def run(parser: _flags.Parser, arguments: Sequence[str]) -> None:
    asked = _flags.parse(parser, arguments)

    from pipeline._summary import counted
    from preshuffle import _storage
    from preshuffle._detokenizing.later import detokenize
    from preshuffle._format.card import card_advice
    from preshuffle._format.layout import DETOKENIZED_FOLDER

    root = _storage.absolute(asked.dataset)
    manifest, written = detokenize(root, asked.workers)
    folder = _storage.shown(_storage.join(root, DETOKENIZED_FOLDER))
    if written:
        _asking.print_line(f"Wrote {counted(written, 'file')} to {folder}.")
    else:
        _asking.print_line(f"{folder} is complete: nothing to do.")
    if advice := card_advice(root, manifest):
        print(inert(advice))
