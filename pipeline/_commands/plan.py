"""Estimate a build from a sample of its input, without building.

Takes the flags of `build`. Reads up to 64 MB from evenly spaced shards, tokenizes some of it, and
prints the tokens, batches, chunks and disk space to expect, and a decoded row. Writes nothing.

example:
  preshuffle plan --input 'pile/*.jsonl.zst' --steps 143000
"""

from collections.abc import Sequence

from pipeline import _flags
from pipeline._commands import print_facts
from preshuffle._terminal import inert
from preshuffle._work.settings import Settings


def add_arguments(parser: _flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH [the settings of build]"
    _flags.add_settings(parser, Settings)


def run(parser: _flags.Parser, arguments: Sequence[str]) -> None:
    settings, _ = _flags.parse_job(parser, Settings, arguments)

    from pipeline._preview import preview

    facts, row = preview(settings)
    print_facts("Estimated from a sample; nothing was built.", facts)
    print(f"\nA row would read like this:\n\n{inert(row)}")
