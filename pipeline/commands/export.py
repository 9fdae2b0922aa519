"""Write a dataset's rows for Megatron or for Mosaic's streaming.

Rows keep their training order and their length. For megatron, each row is one sequence of X.bin
and X.idx. For mds, each row is one sample, with the `tokens` column that llm-foundry reads.

examples:
  preshuffle export out/ --format megatron --output pile_text_document
  preshuffle export out/ --format mds --split validation --output mds/val

Beam's flags, such as --runner, are passed on.
"""

import functools
from collections.abc import Sequence

from pipeline import flags
from pipeline.commands import asking, print_facts, run_job
from preshuffle.interop.export.settings import ExportSettings


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s DIR --format megatron|mds --output X [settings] [Beam's flags]"
    asking.add_dataset(parser)
    flags.add_settings(parser, ExportSettings)


def run(parser: flags.Parser, arguments: Sequence[str]) -> None:
    settings, beam_args = flags.parse_job(parser, ExportSettings, arguments)
    dataset = parser.parse_known_args(arguments)[0].dataset

    from pipeline.driver import Command
    from preshuffle.formats.megatron import strip_suffix
    from preshuffle.interop.export.steps import export_output, launch_export
    from preshuffle.interop.files import take_result
    from preshuffle.storage import shown

    launch, places = functools.partial(launch_export, dataset), {"the dataset": [dataset]}
    command = Command(settings, export_output(settings), launch, other_places=places)
    (job, ran, _), _ = run_job(command, beam_args)
    if not (job and ran):
        return
    take_result(job)
    if settings.format == "mds":
        output, files = shown(settings.output), f"index.json and {job.parts:,} .mds"
    else:
        output = shown(strip_suffix(settings.output))
        files = f"{output}.bin and {output}.idx"
    facts = [("rows", f"{job.rows:,}, as {job.dtype.name}"), ("files", files)]
    print_facts(f"Exported the {settings.split} split to {output}.", facts)
