"""From receipts to the documents that are kept."""

from apache_beam.pvalue import PCollection

from preshuffle.building import arrange
from preshuffle.building.blocks import each_block
from transforms.steps import Exchange, Inputs, JobTransform, Spread, Summarize


class SelectDocuments(JobTransform):
    """Groups the document index by content hash, to deduplicate, hold out and mix.

    Takes receipts. Emits the `documents`, the `schedule` and, as `census`, the list of blocks.
    """

    def expand(self, receipts: PCollection) -> Inputs:
        job = self._job
        listed = receipts | Summarize(job, arrange.number_blocks)
        by_hash = listed | Spread(job, each_block) | Exchange(job, arrange.route_index)
        selected = by_hash["groups"] | Exchange(job, arrange.select_documents)
        return {
            "documents": selected["groups"],
            "census": listed,
            "schedule": selected["results"] | Summarize(job, arrange.schedule_streams, listed),
        }
