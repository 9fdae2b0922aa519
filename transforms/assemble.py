"""From spans to encoded rows."""

from apache_beam.pvalue import PCollection

from preshuffle.building import assemble
from preshuffle.building.job import DatasetRun
from preshuffle.running.pool import Step
from transforms.exchange import Exchange
from transforms.steps import DatasetTransform, Inputs, RunStep


class AssembleRows(DatasetTransform):
    """Moves the tokens of `spans` to their rows, given the `census` and the `plan`.

    This is the one time that tokens travel. Emits parts, encoded as Parquet row groups.
    `cut` is the step that reads a block; one for blocks that need no census is given none.
    """

    def __init__(self, job: DatasetRun, cut: Step = assemble.cut_spans) -> None:
        super().__init__(job)
        self._cut = cut

    def expand(self, inputs: Inputs) -> PCollection:
        job, plan = self._job, inputs["plan"]
        sides = [inputs["census"], plan] if "census" in inputs else [plan]
        cut = inputs["spans"] | RunStep(job, self._cut, *sides)
        by_part = cut["parcels"] | Exchange(job, assemble.BY_PART)
        return (by_part | RunStep(job, assemble.assemble_part, plan))["results"]
