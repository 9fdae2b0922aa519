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
from preshuffle.building.blocks import Block
from preshuffle.building.census import Census, PlacedBlock
from preshuffle.building.launch import launch, read_order
from preshuffle.formats.hashing import checksum
from preshuffle.planning.plan import Extent, make_plan
from preshuffle.planning.schedule import Schedule, Stream
from preshuffle.running.exchange import send

# Dataflow's limit for a shuffled value, the lowest of any runner's.
ELEMENT_LIMIT = 80 * 10**6


@pytest.fixture
def job(shards, settings_for):
    return launch(settings_for(), local=False, cores=256)


def cluster_graph(job):
    root = beam.Pipeline()
    root | transforms.TokenizeShards(job) | transforms.WriteDataset(job)
    return root.to_runner_api()


def test_every_parallel_step_follows_a_shuffle(job):
    """A step fused to a single element's producer would run on one worker."""
    graph = cluster_graph(job)
    leaves = [t for t in graph.components.transforms.values() if not t.subtransforms]
    producers = {output: leaf for leaf in leaves for output in leaf.outputs.values()}
    steps = [leaf for leaf in leaves if "_RunStepFn" in leaf.unique_name]
    assert len(steps) >= 9
    for step in steps:
        chain = [step]
        while chain[-1].spec.urn == common_urns.primitives.PAR_DO.urn:
            chain.append(producers[translations.only_element(main_inputs(chain[-1]))])
        assert chain[-1].spec.urn == common_urns.primitives.GROUP_BY_KEY.urn, step.unique_name
        # A group of parcels that passed through another function could become one huge element.
        assert "Exchange" not in chain[-1].unique_name or len(chain) == 2, step.unique_name


def main_inputs(transform):
    sides = beam_runner_api_pb2.ParDoPayload.FromString(transform.spec.payload).side_inputs
    return [name for tag, name in transform.inputs.items() if tag not in sides]


def test_the_graph_does_not_grow_with_the_input(settings_for, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(30_000):
        (tmp_path / f"in/{number}.jsonl").write_text('{"text": "a"}\n')
    job = launch(settings_for(), local=False, cores=256)
    assert len(read_order(job).shards) == 30_000
    assert cluster_graph(job).ByteSize() < 500_000


def test_a_large_table_travels_in_small_parcels(job):
    rows = ELEMENT_LIMIT // 8
    table = pa.table({"number": np.arange(rows)})
    sizes = [len(each.content) for each in send(job, "any", "one", table, np.zeros(rows, int))]
    assert sum(sizes) > ELEMENT_LIMIT > 8 * max(sizes)


def test_the_piles_plan_and_census_are_small(job):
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
        block = Block(name, number, documents // blocks, tokens // blocks, *checksums)
        placed.append(PlacedBlock(block, number, number * block.records))
    census = Census(blocks=placed, records=documents, tokens=tokens)
    assert len(pickle.dumps([plan, census])) < ELEMENT_LIMIT / 100
