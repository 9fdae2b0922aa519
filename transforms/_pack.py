"""From the stream to spans."""

from apache_beam.pvalue import PCollection

from preshuffle._work import arrange
from transforms._exchange import Exchange
from transforms._steps import Inputs, JobTransform, RunStep


class PackSequences(JobTransform):
    """Cuts the stream's `documents` into rows, and shuffles the rows, given the `plan`.

    Emits spans, grouped by the block that holds their tokens.
    """

    def expand(self, stream: Inputs) -> PCollection:
        packed = stream["documents"] | RunStep(self._job, arrange.pack_sequences, stream["plan"])
        return packed["parcels"] | Exchange(self._job, arrange.BY_BLOCK)
