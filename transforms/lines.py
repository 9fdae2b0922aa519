"""The graph of `convert`."""

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from preshuffle.interop.convert import shuffle, write
from preshuffle.interop.convert.job import ConvertJob
from preshuffle.interop.convert.parts import Part
from preshuffle.interop.convert.read import read_task
from transforms.exchange import Exchange
from transforms.steps import RunStep, RunTransform, Summarize
from transforms.tasks import ListTasks


class ConvertShards(RunTransform):
    """Writes the job's input as JSON Lines, and emits the output's URL once it is in place."""

    _job: ConvertJob

    def expand(self, root: PBegin) -> PCollection:
        job = self._job
        reports = (root | ListTasks(job) | RunStep(job, read_task))["results"]
        if job.settings.shuffles:
            tallies, parts = reports | beam.Partition(_is_part, 2)
            reports = (tallies, parts | ShuffleLines(job)) | beam.Flatten()
        return reports | WriteLines(job)


class ShuffleLines(RunTransform):
    """Takes parts in input order, and emits parts that hold the same lines, shuffled."""

    def expand(self, parts: PCollection) -> PCollection:
        job = self._job
        count = parts | Summarize(job, shuffle.count_ranges)
        routed = parts | beam.Reshuffle() | RunStep(job, shuffle.route_lines, count)
        by_key = routed["parcels"] | Exchange(job, shuffle.BY_KEY)
        return (by_key | RunStep(job, shuffle.sort_lines))["results"]


class WriteLines(RunTransform):
    """Takes parts and tallies, and joins the parts into one file or a file per shard."""

    def expand(self, reports: PCollection) -> PCollection:
        job = self._job
        layout = reports | Summarize(job, write.lay_out_files)
        files = layout | "Files" >> beam.FlatMap(lambda all: all.files) | beam.Reshuffle()
        written = files | RunStep(job, write.write_file)
        return written["results"] | Summarize(job, write.finish_files, layout)


def _is_part(report: object, _: int) -> int:
    return int(isinstance(report, Part))
