"""The graph of `tokenize`."""

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from preshuffle.building.census import take_census
from preshuffle.interop.tokenize import sink
from preshuffle.interop.tokenize.sequences import tokenize_sequences
from transforms.steps import JobTransform, RunStep, Summarize
from transforms.tasks import ListTasks


class TokenizeSequences(JobTransform):
    """Is TokenizeShards for a job that may cut documents into sentences."""

    def expand(self, root: PBegin) -> PCollection:
        tasks = root | ListTasks(self._job)
        return (tasks | RunStep(self._job, tokenize_sequences))["results"]


class WritePairs(JobTransform):
    """Takes receipts, and writes their blocks in input order as one pair, or a pair per shard.

    Emits the output prefix once all files are in place.
    """

    def expand(self, receipts: PCollection) -> PCollection:
        job = self._job
        census = receipts | Summarize(job, take_census)
        blocks = census | "Blocks" >> beam.FlatMap(lambda all: all.blocks)
        measured = blocks | "SpreadBlocks" >> beam.Reshuffle() | RunStep(job, sink.measure_block)
        reports = (receipts, measured["results"]) | beam.Flatten()
        layout = reports | Summarize(job, sink.lay_out_pairs)
        pairs = layout | "Pairs" >> beam.FlatMap(lambda all: all.pairs)
        written = pairs | "SpreadPairs" >> beam.Reshuffle() | RunStep(job, sink.write_pair)
        return written["results"] | Summarize(job, sink.finish_pairs, layout)
