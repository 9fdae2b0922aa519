"""The graph, on one screen."""

import apache_beam as beam
from apache_beam.pvalue import PCollection

from transforms.assemble import AssembleRows
from transforms.manifest import WriteManifest
from transforms.pack import PackSequences
from transforms.select import SelectDocuments
from transforms.shuffle import ShuffleDocuments
from transforms.steps import JobTransform
from transforms.write import WriteChunks


class WriteDataset(JobTransform):
    """Takes the receipts of TokenizeShards or TokenizeTexts, and does the rest of the build.

    Emits the dataset's URL once it is finished.
    """

    def expand(self, receipts: PCollection) -> PCollection:
        job = self._job
        selected = receipts | SelectDocuments(job)
        stream = selected | ShuffleDocuments(job)
        census, schedule, plan = selected["census"], selected["schedule"], stream["plan"]
        packed = stream | PackSequences(job)
        parts = {"spans": packed["spans"], "census": census, "plan": plan} | AssembleRows(job)
        chunks = {"parts": parts, "plan": plan} | WriteChunks(job)
        reports = (receipts, stream["reports"], packed["reports"], chunks) | beam.Flatten()
        return {"reports": reports, "schedule": schedule, "plan": plan} | WriteManifest(job)
