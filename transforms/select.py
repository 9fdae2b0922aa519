"""From receipts to the documents that are kept."""

from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection
from apache_beam.typehints import KV

from preshuffle.building import arrange, history, near, select
from preshuffle.building.blocks import each_block
from preshuffle.building.job import Job, TokenJob
from preshuffle.planning.matching import ROUNDS
from preshuffle.planning.schedule import Selection
from transforms.steps import (
    ChainedExchange,
    Exchange,
    Inputs,
    JobTransform,
    Merge,
    RunStep,
    Send,
    Spread,
    Summarize,
    group_parcels,
)


class SelectDocuments(JobTransform):
    """Groups the document index by content hash, to deduplicate, hold out and mix.

    Takes receipts. Emits the `documents`, the `schedule` and, as `census`, the list of blocks.
    """

    def expand(self, receipts: PCollection) -> Inputs:
        job = self._job
        listed = receipts | Summarize(job, arrange.number_blocks)
        documents, totals = select_documents(job, listed)
        schedule = totals | Summarize(job, arrange.schedule_streams, listed)
        return {"documents": documents, "census": listed, "schedule": schedule}


def select_documents(job: TokenJob, listed: PCollection) -> tuple[PCollection, PCollection]:
    """Takes the list of blocks. Returns the selected index in partitions, and their totals."""
    senders = listed | Spread(job, each_block)
    if isinstance(job, Job) and job.settings.after:
        tables = listed.pipeline | Spread(job, history.list_tables)
        uses = tables | Exchange(job, history.route_table)
        texts = uses["groups"] | RunStep(job, history.weigh_texts, listed)
        sketches = [listed | Spread(job, history.list_sketches)] if job.settings.near else []
        senders = (senders, texts, *sketches) | "WithHistory" >> Merge(job)
    by_hash = senders | Exchange(job, select.route_index)
    if job.selection.near:
        homes = by_hash["groups"] | _FindNearDuplicates(job, listed)
        selected = homes | Send(job, near.select_matched)
    else:
        selected = by_hash["groups"] | Send(job, select.select_documents)
    firsts, totals = selected["results"] | beam.Partition(_is_total, 2)
    firsts.element_type = KV[int, Any]
    by_block = firsts | "ByBlock" >> beam.GroupByKey()
    crowds = by_block | Send(job, select.select_crowds, listed)
    totals = (totals, crowds["results"]) | "AllTotals" >> beam.Flatten()
    return group_parcels(selected["parcels"], crowds["parcels"]), totals


class _FindNearDuplicates(JobTransform):
    """Takes the index in partitions. Emits each one's number, with the keys of its rounds."""

    needs = TokenJob

    def __init__(self, job: TokenJob, listed: PCollection) -> None:
        super().__init__(job)
        self._listed = listed

    def expand(self, index: PCollection) -> PCollection:
        job, rounds = self._job, [index | RunStep(self._job, near.gather_texts)]
        for number in range(1, ROUNDS + 1):
            rows, name = rounds[-1], f"Round{number}"
            for step in near.propose_heads, near.choose_heads, near.offer_heads, near.compare_texts:
                exchange = ChainedExchange(job, step, self._listed)
                rows = (rows | f"{name}{exchange.label}" >> exchange)["groups"]
            rounds.append(rows | f"{name}DropTexts" >> RunStep(job, near.drop_texts))
        keys = tuple(rounds) | Merge(job) | beam.Map(near.by_home).with_output_types(KV[int, int])
        return keys | beam.GroupByKey()


def _is_total(result: object, _: int) -> int:
    return int(isinstance(result, Selection))
