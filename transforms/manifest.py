"""From staged chunks to a finished dataset."""

from apache_beam.pvalue import PCollection

from preshuffle.building.finish import finish
from transforms.steps import Inputs, JobTransform, Summarize


class WriteManifest(JobTransform):
    """Balances the accounts, moves the staged files into place and writes the manifest.

    Takes the `reports` of all earlier steps, the `schedule` and the `plan`. Emits the dataset's URL
    when it is finished and its scratch files are gone.
    """

    def expand(self, inputs: Inputs) -> PCollection:
        return inputs["reports"] | Summarize(self._job, finish, inputs["schedule"], inputs["plan"])
