"""Write the batches that GPT-NeoX draws from a .bin/.idx corpus.

The rows are exactly those of a training run with this corpus, seed, length and batch size, in its
order. No tokenizer is needed. The defaults are Pythia's.

examples:
  preshuffle replay --input corpus_text_document --output out/ --steps 143000
  preshuffle replay --input corpus_text_document --output out/ --steps 1000 --index-maps maps/
  preshuffle replay --input preshuffled/document --output out/ --preshuffled

Beam's flags, such as --runner, are passed on.
"""

import time
from collections.abc import Sequence

from pipeline import _flags
from pipeline._commands import print_facts
from preshuffle._replaying.settings import ReplaySettings


def add_arguments(parser: _flags.Parser) -> None:
    parser.usage = "%(prog)s --input PREFIX --output DIR --steps N [settings] [Beam's flags]"
    _flags.add_settings(parser, ReplaySettings)


def run(parser: _flags.Parser, arguments: Sequence[str]) -> None:
    began = time.monotonic()
    settings, beam_args = _flags.parse_job(parser, ReplaySettings, arguments)

    from pipeline._display import show_progress
    from pipeline._replay import run_replay
    from pipeline._summary import summarize

    with show_progress():
        manifest, already_built = run_replay(settings, beam_args)
    if manifest is None:
        print("The job was written down for a later launch; nothing has run yet.")
    elif already_built:
        print_facts(f"{settings.output} is already built: nothing to do.", summarize(manifest))
    else:
        seconds = time.monotonic() - began
        print_facts(f"Built {settings.output} in {seconds:.1f} s.", summarize(manifest))
