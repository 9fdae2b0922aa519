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

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import write_files
from preshuffle.interop.tokenize.settings import TokenizeSettings


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH --output-prefix PREFIX [settings] [Beam's flags]"
    flags.add_settings(parser, TokenizeSettings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, beam_args = flags.parse_job(parser, TokenizeSettings, arguments)

    from pipeline.run_tokenize import run_tokenize

    write_files(settings.output_prefix, lambda: run_tokenize(settings, beam_args))
