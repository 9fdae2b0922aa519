"""The graph, on one screen."""

from apache_beam.pvalue import PCollection

from transforms._assemble import AssembleRows
from transforms._manifest import WriteManifest
from transforms._pack import PackSequences
from transforms._select import SelectDocuments
from transforms._shuffle import ShuffleDocuments
from transforms._steps import JobTransform
from transforms._write import WriteChunks


class WriteDataset(JobTransform):
    """Takes the receipts of TokenizeShards or TokenizeTexts, and does the rest of the build.

    Emits the dataset's URL once it is finished.
    """

    def expand(self, receipts: PCollection) -> PCollection:
        job = self._job
        selected = receipts | SelectDocuments(job)
        stream = selected | ShuffleDocuments(job)
        census, schedule, plan = selected["census"], selected["schedule"], stream["plan"]
        spans = stream | PackSequences(job)
        parts = {"spans": spans, "census": census, "plan": plan} | AssembleRows(job)
        chunks = {"parts": parts, "plan": plan} | WriteChunks(job)
        accounts = {"chunks": chunks, "receipts": receipts, "schedule": schedule, "plan": plan}
        return accounts | WriteManifest(job)
