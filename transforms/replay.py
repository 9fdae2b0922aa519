"""The graph of a replay: other spans, for the transforms that end a build."""

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from preshuffle.building.arrange import BY_BLOCK
from preshuffle.interop.replay import steps
from preshuffle.interop.replay.launch import Replay
from preshuffle.interop.replay.steps import finish_replay
from transforms.assemble import AssembleRows
from transforms.exchange import Exchange
from transforms.steps import RunStep, Summarize
from transforms.write import WriteChunks


class ReplayCorpus(beam.PTransform):
    """Writes the rows that the job's partitions describe, and emits the dataset's URL."""

    def __init__(self, job: Replay) -> None:
        super().__init__()
        self._job = job

    def expand(self, root: PBegin) -> PCollection:
        job = self._job
        scans = root | "Inputs" >> _Count(len(job.inputs)) | RunStep(job, steps.scan_input)
        plan = scans["results"] | Summarize(job, steps.plan_replay)
        partitions = root | "Partitions" >> _Count(job.stream.partitions)
        spans = (partitions | RunStep(job, steps.place_spans))["parcels"] | Exchange(job, BY_BLOCK)
        parts = {"spans": spans, "plan": plan} | AssembleRows(job, steps.cut_in_place)
        chunks = {"parts": parts, "plan": plan} | WriteChunks(job)
        return chunks | Summarize(job, finish_replay, plan)


class _Count(beam.PTransform):
    """Emits the numbers below `count`, spread over the workers."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def expand(self, root: PBegin) -> PCollection:
        return root | beam.Impulse() | beam.FlatMap(_numbers, self._count) | beam.Reshuffle()


def _numbers(_: bytes, count: int) -> list[int]:
    return list(range(count))
