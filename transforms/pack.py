"""From the stream to spans."""

from preshuffle.building import arrange
from transforms.exchange import Exchange
from transforms.steps import Inputs, JobTransform, RunStep


class PackSequences(JobTransform):
    """Cuts the streams' `pieces` into rows, and shuffles the rows, given the `plan`.

    Emits `spans`, grouped by the block that holds their tokens, and `reports` for the manifest.
    """

    def expand(self, stream: Inputs) -> Inputs:
        packed = stream["pieces"] | RunStep(self._job, arrange.pack_sequences, stream["plan"])
        return {
            "spans": packed["parcels"] | Exchange(self._job, arrange.BY_BLOCK),
            "reports": packed["results"],
        }
