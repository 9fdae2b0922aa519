"""Check a dataset against its manifest, and name each damaged file.

Reads every byte. Checks sizes and checksums, file names, the schema, that uid and batch_idx run
without a gap, row lengths, the range of token ids, the content hash and the accounts.
Exits with 1 if any check fails.
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import asking, print_facts


def add_arguments(parser: flags.Parser) -> None:
    asking.add_dataset(parser)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    dataset = flags.parse(parser, arguments).dataset

    from pipeline.summary import summarize
    from preshuffle import verify

    print_facts(f"{dataset} passed every check.", summarize(verify(dataset)))
