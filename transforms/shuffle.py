"""From kept documents to the stream."""

from preshuffle.building import arrange
from transforms.exchange import Exchange
from transforms.steps import Inputs, JobTransform, RunStep, Summarize


class ShuffleDocuments(JobTransform):
    """Sorts `documents` by their shuffle key, given the `schedule`.

    Emits the `pieces` of each partition of each stream, the `plan` that places the partitions, and
    `reports` for the manifest. The order does not depend on the number of partitions.
    """

    def expand(self, selected: Inputs) -> Inputs:
        job, schedule = self._job, selected["schedule"]
        keyed = selected["documents"] | RunStep(job, arrange.shuffle_documents, schedule)
        by_key = keyed["parcels"] | Exchange(job, arrange.BY_KEY)
        ordered = by_key | RunStep(job, arrange.sort_documents, schedule)
        return {
            "pieces": ordered["parcels"] | Exchange(job, arrange.SORTED),
            "plan": ordered["results"] | Summarize(job, arrange.plan_rows, schedule),
            "reports": keyed["results"],
        }
