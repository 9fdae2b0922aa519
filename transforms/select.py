"""From receipts to the documents that are kept."""

import apache_beam as beam
from apache_beam.pvalue import PCollection

from preshuffle.building import arrange
from preshuffle.building.census import take_census
from transforms.exchange import Exchange
from transforms.steps import Inputs, JobTransform, RunStep, Summarize


class SelectDocuments(JobTransform):
    """Groups the document index by content hash, to deduplicate, hold out and mix.

    Takes receipts. Emits the `documents`, the `census` of blocks and the `schedule`.
    """

    def expand(self, receipts: PCollection) -> Inputs:
        job = self._job
        census = receipts | Summarize(job, take_census)
        blocks = census | "Blocks" >> beam.FlatMap(lambda all: all.blocks) | beam.Reshuffle()
        records = census | "Records" >> beam.Map(lambda all: all.records)
        routed = blocks | RunStep(job, arrange.route_index, records)
        by_hash = routed["parcels"] | Exchange(job, arrange.BY_HASH)
        selected = by_hash | RunStep(job, arrange.select_documents)
        return {
            "documents": selected["parcels"] | Exchange(job, arrange.SELECTED),
            "census": census,
            "schedule": selected["results"] | Summarize(job, arrange.make_schedule, census),
        }
