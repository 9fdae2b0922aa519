"""Write the batches that GPT-NeoX draws from a .bin/.idx corpus.

The rows are exactly those of a training run with this corpus, seed, length and batch size, in its
order. No tokenizer is needed. The defaults are Pythia's.

examples:
  preshuffle replay --input corpus_text_document --output out/ --steps 143000
  preshuffle replay --input corpus_text_document --output out/ --steps 1000 --index-maps maps/
  preshuffle replay --input preshuffled/document --output out/ --preshuffled

Beam's flags, such as --runner, are passed on.
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import write_dataset
from preshuffle.interop.replay.settings import ReplaySettings


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PREFIX --output DIR --steps N [settings] [Beam's flags]"
    flags.add_settings(parser, ReplaySettings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, beam_args = flags.parse_job(parser, ReplaySettings, arguments)

    from pipeline.driver import Command
    from preshuffle.interop.replay.launch import launch_replay
    from preshuffle.running.datasets import DatasetOutput

    write_dataset(Command(settings, DatasetOutput.at(settings.output), launch_replay), beam_args)
