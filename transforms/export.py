"""From a dataset to another trainer's format."""

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from preshuffle.interop.export.job import Export
from preshuffle.interop.export.steps import publish_parts, stage_part
from transforms.steps import RunStep, Summarize


class ExportRows(beam.PTransform):
    """Encodes the rows part by part, then publishes them. No token passes through the runner."""

    def __init__(self, job: Export) -> None:
        super().__init__()
        self._job = job

    def expand(self, root: PBegin) -> PCollection:
        numbers = root | beam.Create(range(self._job.parts))
        staged = numbers | RunStep(self._job, stage_part)
        return staged["results"] | Summarize(self._job, publish_parts)
