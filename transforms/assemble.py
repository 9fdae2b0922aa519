"""From spans to encoded rows."""

from apache_beam.pvalue import PCollection

from preshuffle.building import assemble
from preshuffle.building.job import DatasetRun
from preshuffle.running.steps import Step
from transforms.steps import Exchange, Inputs, JobTransform, RunStep


class AssembleRows(JobTransform):
    """Moves the tokens of `spans` to their rows, given the `plan` and the `census` of blocks.

    This is the one time that tokens travel. Emits parts, encoded as Parquet row groups.
    `cut` is the step that reads a block; one that needs no list of blocks is given none.
    """

    needs = DatasetRun

    def __init__(self, job: DatasetRun, cut: Step = assemble.cut_spans) -> None:
        super().__init__(job)
        self._cut = cut

    def expand(self, inputs: Inputs) -> PCollection:
        job, plan = self._job, inputs["plan"]
        sides = [inputs["census"], plan] if "census" in inputs else [plan]
        by_part = inputs["spans"] | Exchange(job, self._cut, *sides)
        return by_part["groups"] | RunStep(job, assemble.assemble_part, plan)
