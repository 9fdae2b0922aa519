"""From encoded rows to a finished dataset, and the graph that leads there from receipts."""

import apache_beam as beam
from apache_beam.pvalue import PCollection

from preshuffle.building.finish import finish
from preshuffle.building.job import DatasetRun
from preshuffle.building.write import write_chunk
from transforms.assemble import AssembleRows
from transforms.pack import PackSequences
from transforms.select import SelectDocuments
from transforms.shuffle import ShuffleDocuments
from transforms.steps import Inputs, JobTransform, Publish, RunStep


class WriteDataset(JobTransform):
    """Takes the receipts of any Tokenize transforms, and does the rest of the build.

    Emits the dataset's URL once it is finished.
    """

    def expand(self, receipts: PCollection) -> PCollection:
        job = self._job
        selected = receipts | SelectDocuments(job)
        stream = selected | ShuffleDocuments(job)
        blocks, schedule, plan = selected["census"], selected["schedule"], stream["plan"]
        packed = stream | PackSequences(job)
        parts = {"spans": packed["spans"], "census": blocks, "plan": plan} | AssembleRows(job)
        chunks = {"parts": parts, "plan": plan} | WriteChunks(job)
        reports = (receipts, stream["reports"], packed["reports"], chunks) | beam.Flatten()
        return {"reports": reports, "schedule": schedule, "plan": plan} | WriteManifest(job)


class WriteChunks(JobTransform):
    """Joins `parts` into staged Parquet files, given the `plan`, and emits reports of them."""

    needs = DatasetRun

    def expand(self, inputs: Inputs) -> PCollection:
        keyed = inputs["parts"] | beam.Map(_by_chunk).with_output_types(tuple[int, object])
        return keyed | beam.GroupByKey() | RunStep(self._job, write_chunk, inputs["plan"])


class WriteManifest(JobTransform):
    """Balances the accounts, moves the staged files into place and writes the manifest.

    Takes the `reports` of all earlier steps, the `schedule` and the `plan`. Emits the dataset's URL
    when it is finished and its scratch files are gone.
    """

    def expand(self, inputs: Inputs) -> PCollection:
        return inputs["reports"] | Publish(self._job, finish, inputs["schedule"], inputs["plan"])


def _by_chunk(part: Inputs) -> Inputs:
    return part.chunk, part
