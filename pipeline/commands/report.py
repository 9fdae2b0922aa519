"""Write a page that shows what went into a dataset.

It has the way from records read to tokens written, the documents' lengths, the mix of sources over
training, and sample rows. It is one HTML file, without scripts, and loads nothing.
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import asking


def add_arguments(parser: flags.Parser) -> None:
    asking.add_dataset(parser)
    parser.add_argument(
        "--output",
        default="report.html",
        metavar="FILE",
        help="Default: report.html. Only an earlier report is replaced.",
    )
    parser.add_argument(
        "--samples",
        type=asking.count,
        default=3,
        metavar="N",
        help="Rows to show, evenly spread. With 0, the page holds no document's text. Default: 3.",
    )


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.report import write_report

    write_report(*asking.open_dataset(asked.dataset), asked.output, asked.samples)
    asking.print_line(f"Wrote {asked.output}.")
