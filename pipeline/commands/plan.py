"""Estimate a build from a sample of its input, without building.

Takes the flags of `build`. Reads up to 64 MB from evenly spaced shards, tokenizes some of it, and
prints the tokens, batches, chunks and disk space to expect, and a decoded row. Writes nothing.

example:
  preshuffle plan --input 'pile/*.jsonl.zst' --steps 143000
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import print_facts
from preshuffle.building.settings import Settings
from preshuffle.messages import inert


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH [the settings of build]"
    flags.add_settings(parser, Settings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, _ = flags.parse_job(parser, Settings, arguments)

    from pipeline.preview import preview

    facts, row = preview(settings)
    print_facts("Estimated from a sample; nothing was built.", facts)
    print(f"\nA row would read like this:\n\n{inert(row)}")
