"""From kept documents to the stream."""

from preshuffle.building import arrange
from transforms.steps import Exchange, Inputs, JobTransform, Send, Summarize, group_parcels


class ShuffleDocuments(JobTransform):
    """Sorts `documents` by their shuffle key, given the `schedule`.

    Emits the `pieces` of each partition of each stream, the `plan` that places the partitions, and
    `reports` for the manifest. The order does not depend on the number of partitions.
    """

    def expand(self, selected: Inputs) -> Inputs:
        job, schedule = self._job, selected["schedule"]
        keyed = selected["documents"] | Exchange(job, arrange.shuffle_documents, schedule)
        ordered = keyed["groups"] | Send(job, arrange.sort_documents, schedule)
        return {
            "pieces": group_parcels(ordered["parcels"]),
            "plan": ordered["results"] | Summarize(job, arrange.plan_rows, schedule),
            "reports": keyed["results"],
        }
