"""Join Megatron .bin/.idx pairs into one pair.

The pairs directly in a folder are joined in natural order, part2 before part10. Several inputs
are joined in the order given. Documents keep their bounds. Unpaired or damaged files and mixed
token types are refused before anything is written.

examples:
  preshuffle merge --input parts/ --output-prefix corpus
  preshuffle merge --input books.bin web.bin --output-prefix corpus --data-impl lazy
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import print_facts
from preshuffle.interop.settings import MergeSettings


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH --output-prefix P [settings]"
    flags.add_settings(parser, MergeSettings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    # Refuses Beam's flags, since a merge is one sequential copy.
    flags.parse(parser, arguments)
    settings, _ = flags.parse_job(parser, MergeSettings, arguments)

    from preshuffle.formats.megatron import strip_suffix
    from preshuffle.interop.merge import merge
    from preshuffle.storage import shown

    pairs = merge(settings)
    output = shown(strip_suffix(settings.output_prefix))
    facts = [
        ("pairs", f"{len(pairs):,}"),
        ("documents", f"{sum(pair.documents for pair in pairs):,}"),
        ("sequences", f"{sum(pair.sequences for pair in pairs):,}"),
        ("tokens", f"{sum(pair.tokens for pair in pairs):,}, as {pairs[0].dtype.name}"),
    ]
    print_facts(f"Wrote {output}.bin and {output}.idx.", facts)
