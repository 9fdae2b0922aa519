"""From kept documents to the stream."""

from preshuffle._work import arrange
from transforms._exchange import Exchange
from transforms._steps import Inputs, JobTransform, RunStep, Summarize


class ShuffleDocuments(JobTransform):
    """Sorts `documents` by their shuffle key, given the `schedule`.

    Emits the `documents` in partitions of the stream, and the `plan` that places each partition.
    The order does not depend on the number of partitions.
    """

    def expand(self, selected: Inputs) -> Inputs:
        job = self._job
        keyed = selected["documents"] | RunStep(
            job, arrange.shuffle_documents, selected["schedule"]
        )
        by_key = keyed["parcels"] | Exchange(job, arrange.BY_KEY)
        ordered = by_key | RunStep(job, arrange.sort_documents)
        return {
            "documents": ordered["parcels"] | Exchange(job, arrange.SORTED),
            "plan": ordered["results"] | Summarize(job, arrange.plan_rows),
        }
