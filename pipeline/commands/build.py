"""Turn text shards into shuffled, batch-aligned Parquet chunks.

Each document is tokenized and ended with EOS. Documents are shuffled, joined into one stream and
cut into rows; rows are shuffled and grouped into batches. The same documents, settings and seed
give the same rows, however they are sharded and wherever the job runs.

examples:
  preshuffle build --input 'pile/*.jsonl.zst' --output out/
  preshuffle build --input corpus/ --output out/ --tokenizer openai-community/gpt2 \\
      --seq-length 1024 --batch-size 512 --text-field content
  preshuffle build --config run.yaml --seed 7 --work-dir tokens/

An interrupted build resumes when run again. Beam's flags, such as --runner, are passed on.
"""

from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import write_dataset
from preshuffle.building.settings import Settings


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH --output DIR [settings] [Beam's flags]"
    flags.add_settings(parser, Settings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, beam_args = flags.parse_job(parser, Settings, arguments)

    from pipeline.driver import build_command

    write_dataset(build_command(settings), beam_args)
