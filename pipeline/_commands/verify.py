"""Check a dataset against its manifest, and name each damaged file.

Reads every byte. Checks sizes and checksums, file names, the schema, that uid and batch_idx run
without a gap, row lengths, the range of token ids, the content hash and the accounts.
Exits with 1 if any check fails.
"""

from collections.abc import Sequence

from pipeline import _flags
from pipeline._commands import print_facts


def add_arguments(parser: _flags.Parser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder or URL.")


def run(parser: _flags.Parser, arguments: Sequence[str]) -> None:
    dataset = _flags.parse(parser, arguments).dataset

    from pipeline._summary import summarize
    from preshuffle import verify

    print_facts(f"{dataset} passed every check.", summarize(verify(dataset)))
