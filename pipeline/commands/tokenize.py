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
from pipeline.commands import print_facts, run_job
from preshuffle.interop.settings import pair_output
from preshuffle.interop.tokenize.settings import TokenizeSettings
from preshuffle.messages import amount, counted
from preshuffle.storage import shown


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH --output-prefix PREFIX [settings] [Beam's flags]"
    flags.add_settings(parser, TokenizeSettings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, beam_args = flags.parse_job(parser, TokenizeSettings, arguments)

    from pipeline.driver import Command
    from pipeline.summary import summarize_files
    from preshuffle.formats.megatron import megatron_dtype
    from preshuffle.interop.files import take_result
    from preshuffle.interop.tokenize.launch import launch_tokenize
    from preshuffle.interop.tokenize.sequences import tokenize_sequences

    output = pair_output(settings.output_prefix)
    command = Command(settings, output, launch_tokenize, tokenize_sequences)
    (job, ran, tasks), took = run_job(command, beam_args)
    if not (job and ran):
        return
    result, spec = take_result(job), job.tokenizer
    facts, counts = list(summarize_files(tasks, result, settings.without_effect)), result.counts
    facts.append(("tokenizer", f"{spec.name} (engine: {spec.engine})"))
    ending = f"id {spec.suffix[0]} ends each document" if spec.suffix else None
    facts.append(("EOS", ending or "none; --append-eos would end each document with one"))
    if settings.cn_whole_word_segment:
        grown = f"{spec.highest_id + 1:,} tokens with the marked forms"
        facts.append(("vocabulary", f"{grown}, in {shown(output.url)}_tokenizer/"))
    written = (
        f"{counted(counts.tokens_written, 'token')} ({megatron_dtype(spec.highest_id).name}) in "
        f"{counted(counts.sequences_written, 'sequence')}, "
        f"{counted(len(tasks.shards) if settings.per_shard else 1, 'pair')} "
        f"({settings.data_impl}), {amount(counts.bytes_written, 'B')}"
    )
    print_facts(f"Wrote {settings.output_prefix} {took}.", [*facts, ("output", written)])
