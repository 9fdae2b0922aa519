"""The graph of each command. Each ends by emitting its output's URL."""

import functools
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from preshuffle.building.blocks import each_block, list_blocks
from preshuffle.building.job import Job
from preshuffle.interop.convert import steps as convert
from preshuffle.interop.convert.launch import ConvertJob
from preshuffle.interop.export import steps as export
from preshuffle.interop.files import each_file
from preshuffle.interop.replay import steps as replay
from preshuffle.interop.replay.launch import Replay
from preshuffle.interop.tokenize import pairs, verdicts
from preshuffle.interop.tokenize.launch import TokenizeJob
from preshuffle.interop.tokenize.sequences import tokenize_sequences
from preshuffle.running.run import Run
from preshuffle.running.steps import Step
from transforms.assemble import AssembleRows
from transforms.select import select_documents
from transforms.steps import Exchange, Publish, RunStep, Spread, SpreadTasks, Summarize
from transforms.tokenize import TokenizeShards
from transforms.write import WriteChunks, WriteDataset


@functools.singledispatch
def add_graph(job: Run, root: Any) -> PCollection:
    raise NotImplementedError(type(job).__name__)


@add_graph.register
def _build(job: Job, root: Any) -> PCollection:
    return root | TokenizeShards(job) | WriteDataset(job)


@add_graph.register
def _replay(job: Replay, root: Any) -> PCollection:
    """Makes other spans, for the transforms that end a build."""
    scans = root | Spread(job, replay.list_inputs) | RunStep(job, replay.scan_input)
    plan = scans | Summarize(job, replay.plan_replay)
    spans = root | Spread(job, replay.list_partitions) | Exchange(job, replay.place_spans)
    parts = {"spans": spans["groups"], "plan": plan} | AssembleRows(job, replay.cut_in_place)
    chunks = {"parts": parts, "plan": plan} | WriteChunks(job)
    return chunks | Publish(job, replay.finish_replay, plan)


@add_graph.register
def _tokenize(job: TokenizeJob, root: Any) -> PCollection:
    receipts = root | SpreadTasks(job) | RunStep(job, tokenize_sequences)
    listed = receipts | Summarize(job, list_blocks)
    if job.settings.selects:
        sent = select_documents(job, listed)[0] | Exchange(job, verdicts.send_verdicts, listed)
        found = [sent["results"], sent["groups"] | RunStep(job, pairs.slice_selected, listed)]
    else:
        found = [listed | Spread(job, each_block) | RunStep(job, pairs.slice_block)]
    reports = (receipts, *found) | "AllReports" >> beam.Flatten()
    return _write_files(job, reports, pairs.plan_pairs, pairs.write_pair, pairs.finish_pairs)


@add_graph.register
def _convert(job: ConvertJob, root: Any) -> PCollection:
    reports = root | SpreadTasks(job) | RunStep(job, convert.read_lines)
    if job.settings.shuffles:
        counts, lines = reports | beam.Partition(_holds_lines, 2)
        ranges = lines | Summarize(job, convert.count_ranges)
        by_key = lines | beam.Reshuffle() | Exchange(job, convert.route_lines, ranges)
        reports = (counts, by_key["groups"] | RunStep(job, convert.sort_lines)) | beam.Flatten()
    return _write_files(job, reports, convert.plan_files, convert.write_file, convert.finish_files)


@add_graph.register
def _export(job: export.Export, root: Any) -> PCollection:
    """No token passes through the runner."""
    parts = root | Spread(job, export.list_parts) | RunStep(job, export.encode_part)
    return parts | Publish(job, export.finish_export)


def _write_files(job: Run, reports: PCollection, plan: Step, write: Step, end: Step) -> PCollection:
    listed = reports | Summarize(job, plan)
    return listed | Spread(job, each_file) | RunStep(job, write) | Publish(job, end, listed)


def _holds_lines(report: object, _: int) -> int:
    return int(isinstance(report, convert.StoredLines))
