"""List the batches that hold a phrase.

examples:
  preshuffle find out/ "to be or not to be"
  preshuffle find out/ "canary string" --ignore-case --json

Every row is decoded and searched, so the phrase is found however it was tokenized. A phrase that
the end of a row cuts in two is not found: no row holds it, and its halves are usually in different
batches. Try a shorter phrase, or `preshuffle trace` for a whole document.
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import asking
from pipeline.commands.asking import print_line

_MOST_BATCHES = 200


def add_arguments(parser: flags.Parser) -> None:
    asking.add_dataset(parser)
    parser.add_argument("phrase", type=asking.utf8, metavar="PHRASE", help="Plain text.")
    parser.add_argument("--ignore-case", action="store_true", help="Let a match A.")
    parser.add_argument(
        "--limit",
        type=asking.count,
        default=20,
        metavar="N",
        help="Rows to list with an excerpt. All are counted. Default: 20.",
    )
    asking.add_workers(parser)
    asking.add_json(parser)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    asked = flags.parse(parser, arguments)

    from preshuffle.inspecting.find import find
    from preshuffle.inspecting.sweep import choose_workers
    from preshuffle.messages import counted

    root, manifest = asking.open_dataset(asked.dataset)
    workers = choose_workers(manifest, asked.workers)
    found = find(
        root,
        manifest,
        asked.phrase,
        ignore_case=asked.ignore_case,
        limit=asked.limit,
        workers=workers,
    )
    if asked.json:
        asking.print_json(found)
        return
    for hit in found.hits:
        origin = f": {asking.describe(hit.origin)}" if hit.origin else ""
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
