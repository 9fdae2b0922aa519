"""From spans to encoded rows."""

from apache_beam.pvalue import PCollection

from preshuffle._work import assemble
from transforms._exchange import Exchange
from transforms._steps import Inputs, JobTransform, RunStep


class AssembleRows(JobTransform):
    """Moves the tokens of `spans` to their rows, given the `census` and the `plan`.

    This is the one time that tokens travel. Emits parts, encoded as Parquet row groups.
    """

    def expand(self, inputs: Inputs) -> PCollection:
        job, plan = self._job, inputs["plan"]
        cut = inputs["spans"] | RunStep(job, assemble.cut_spans, inputs["census"], plan)
        by_part = cut["parcels"] | Exchange(job, assemble.BY_PART)
        return (by_part | RunStep(job, assemble.assemble_part, plan))["results"]
