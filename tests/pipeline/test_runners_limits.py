"""The graph keeps its parallelism on a cluster, and stays within the runners' size limits."""

import dataclasses
import pickle

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import translations

import transforms
from preshuffle.building.blocks import Block, BlockList, NumberedBlock
from preshuffle.building.launch import launch_build
from preshuffle.formats.hashing import checksum
from preshuffle.planning.plan import Extent, make_plan
from preshuffle.planning.schedule import Schedule, Stream
from preshuffle.running.datasets import DatasetOutput
from preshuffle.running.exchange import Keyed, send
from preshuffle.running.tasks import read_tasks
from tests.launching import launched

# Dataflow's limit for a shuffled value, the lowest of any runner's.
ELEMENT_LIMIT = 80 * 10**6


def for_cluster(settings):
    return launched(launch_build, settings, DatasetOutput.at(settings.output))


@pytest.fixture
def job(shards, settings_for):
    return for_cluster(settings_for())


def cluster_graph(job):
    root = beam.Pipeline()
    root | transforms.TokenizeShards(job) | transforms.WriteDataset(job)
    return root.to_runner_api()


def test_every_parallel_step_follows_a_shuffle(job):
    """A step fused to a single element's producer would run on one worker."""
    graph = cluster_graph(job)
    leaves = [t for t in graph.components.transforms.values() if not t.subtransforms]
    producers = {output: leaf for leaf in leaves for output in leaf.outputs.values()}
    names = "TokenizeTask RouteIndex SelectDocuments ShuffleDocuments SortDocuments PackSequences"
    names += " SelectCrowds CutSpans AssemblePart WriteChunk"
    for name in names.split():
        (step,) = (leaf for leaf in leaves if f"/{name}/ParDo" in leaf.unique_name)
        chain = [step]
        while chain[-1].spec.urn == common_urns.primitives.PAR_DO.urn:
            chain.append(producers[translations.only_element(main_inputs(chain[-1]))])
        assert chain[-1].spec.urn == common_urns.primitives.GROUP_BY_KEY.urn, step.unique_name
        # A group of parcels that passed through another function could become one huge element.
        assert "Reshuffle" in chain[-1].unique_name or len(chain) == 2, step.unique_name


def main_inputs(transform):
    sides = beam_runner_api_pb2.ParDoPayload.FromString(transform.spec.payload).side_inputs
    return [name for tag, name in transform.inputs.items() if tag not in sides]


def test_the_graph_does_not_grow_with_the_input(settings_for, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(30_000):
        (tmp_path / f"in/{number}.jsonl").write_text('{"text": "a"}\n')
    job = for_cluster(settings_for())
    assert len(read_tasks(job).shards) == 30_000
    assert cluster_graph(job).ByteSize() < 500_000


def test_a_large_table_travels_in_small_parcels(job):
    rows = ELEMENT_LIMIT // 8
    table = pa.table({"number": np.arange(rows)})
    sizes = [len(each.content) for each in send(Keyed(table, np.zeros(rows, int)), None, "one")]
    assert sum(sizes) > ELEMENT_LIMIT > 8 * max(sizes)


def test_the_piles_plan_and_list_of_blocks_are_small(job):
    """Each is one element, and they are the only ones that grow with the input."""
    documents, tokens, blocks = 211 * 10**6, 334 * 10**9, 825 * 4
    settings = dataclasses.replace(job.settings, seq_length=2048, batch_size=1024)
    count = job.partitions(documents + tokens // settings.seq_length)
    schedule = Schedule({}, {}, [Stream("train", 0, 1234, documents, tokens)], documents)
    extents = (Extent(0, each, *[tokens // count] * 3) for each in range(count))
    plan = make_plan(extents, schedule, settings, 50_276)
    assert plan.layouts["train"].batches == tokens // 2048 // 1024
    placed = []
    for number in range(blocks):
        name, *checksums = (checksum(f"{number}{kind}".encode()) for kind in "abc")
        block = Block(name, True, documents // blocks, *checksums)
        placed.append(NumberedBlock(block, number, number * block.records, documents))
    assert len(pickle.dumps([plan, BlockList(placed, documents)])) < ELEMENT_LIMIT / 100
