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
from pipeline.commands import print_facts, run_job
from preshuffle.interop.convert.settings import ConvertSettings
from preshuffle.messages import amount, counted
from preshuffle.storage import shown


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --input PATH --output FILE [settings] [Beam's flags]"
    flags.add_settings(parser, ConvertSettings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, beam_args = flags.parse_job(parser, ConvertSettings, arguments)

    from pipeline.driver import Command
    from pipeline.summary import summarize_files
    from preshuffle.interop.convert.launch import convert_output, launch_convert
    from preshuffle.interop.convert.steps import read_lines
    from preshuffle.interop.files import take_result

    command = Command(settings, convert_output(settings), launch_convert, read_lines)
    (job, ran, tasks), took = run_job(command, beam_args)
    if not (job and ran):
        return
    result, ignored = take_result(job), ["--log-interval"] * (settings.log_interval is not None)
    order = f"shuffled with seed {settings.seed}" if settings.shuffles else "as in the input"
    files = f"{counted(len(tasks.shards), 'file')} in " if settings.no_merge else ""
    output = f"{files}{shown(job.output.url)}, {amount(result.counts.bytes_written, 'B')}"
    facts = [*summarize_files(tasks, result, ignored), ("order", order), ("output", output)]
    print_facts(f"Wrote {settings.output} {took}.", facts)
