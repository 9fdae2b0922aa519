"""Turn raw text files into shuffled JSON Lines.

A document ends at a blank line, and is kept if it has more than 10 characters. A file whose
extension names no other format is read as plain text. The same files and seed give the same order.
The flags of PaddleNLP's trans_to_json.py are accepted; docs/migrating.md lists what differs.

examples:
  preshuffle convert --input raw/ --output corpus.jsonl.zst
  preshuffle convert --input raw/ --output corpus.jsonl --doc-separator '</doc>' --no-shuffle
  preshuffle convert --input raw/ --output converted/ --no-merge

Beam's flags, such as --runner, are passed on.
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import write_files
from preshuffle.interop.convert.settings import ConvertSettings


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH --output FILE [settings] [Beam's flags]"
    flags.add_settings(parser, ConvertSettings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, beam_args = flags.parse_job(parser, ConvertSettings, arguments)

    from pipeline.run_convert import run_convert

    write_files(settings.output, lambda: run_convert(settings, beam_args))
