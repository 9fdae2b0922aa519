"""Turn text shards into Megatron's .bin and .idx files.

Documents keep their input order, with shards sorted by path, and end with EOS only if you ask.
The flags of PaddleNLP's create_pretraining_data.py and of NeMo's preprocessing script are accepted;
docs/migrating.md lists the defaults that differ.

examples:
  preshuffle tokenize --input 'pile/*.jsonl.zst' --output-prefix data/pile --append-eos
  preshuffle tokenize --input pile/ --output-prefix data/my-llama --per-shard --append-eos \\
      --tokenizer tokenizer.model
  preshuffle tokenize --input baike.jsonl --output-prefix baike --split-sentences --chinese \\
      --cn-whole-word-segment --tokenizer google-bert/bert-base-multilingual-cased

An interrupted run resumes when run again. Beam's flags, such as --runner, are passed on.
"""

import time
from collections.abc import Sequence

from pipeline import _flags
from pipeline._commands import print_facts
from preshuffle._megatron.settings import TokenizeSettings


def add_arguments(parser: _flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH --output-prefix PREFIX [settings] [Beam's flags]"
    _flags.add_settings(parser, TokenizeSettings)


def run(parser: _flags.Parser, arguments: Sequence[str]) -> None:
    began = time.monotonic()
    settings, beam_args = _flags.parse_job(parser, TokenizeSettings, arguments)

    from pipeline._display import show_progress
    from pipeline._tokenize import run_tokenize

    with show_progress():
        facts = run_tokenize(settings, beam_args)
    if facts is None:
        print("The job was written down for a later launch; nothing has run yet.")
    else:
        print_facts(f"Wrote {settings.output_prefix} in {time.monotonic() - began:.1f} s.", facts)
