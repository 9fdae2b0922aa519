"""From staged chunks to a finished dataset."""

import apache_beam as beam
from apache_beam.pvalue import PCollection

from preshuffle._work.finish import finish
from transforms._steps import Inputs, JobTransform, Summarize


class WriteManifest(JobTransform):
    """Balances the accounts, moves the `chunks` into place and writes the manifest.

    Also takes the `receipts`, the `schedule` and the `plan`. Emits the dataset's URL when it is
    finished and its scratch files are gone.
    """

    def expand(self, inputs: Inputs) -> PCollection:
        receipts = inputs["receipts"] | beam.combiners.ToList()
        sides = receipts, inputs["schedule"], inputs["plan"]
        return inputs["chunks"] | Summarize(self._job, finish, *sides)
