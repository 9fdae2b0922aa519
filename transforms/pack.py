"""From the stream to spans."""

from preshuffle.building.arrange import pack_sequences
from transforms.steps import Exchange, Inputs, JobTransform


class PackSequences(JobTransform):
    """Cuts the streams' `pieces` into rows, and shuffles the rows, given the `plan`.

    Emits `spans`, grouped by the block that holds their tokens, and `reports` for the manifest.
    """

    def expand(self, stream: Inputs) -> Inputs:
        packed = stream["pieces"] | Exchange(self._job, pack_sequences, stream["plan"])
        return {"spans": packed["groups"], "reports": packed["results"]}
