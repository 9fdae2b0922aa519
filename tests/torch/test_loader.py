"""The loader on real torch. Run by `make test-torch`."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pipeline
from preshuffle import Dataset, UsageError
from preshuffle.torch import build_dataloader
from tests.corpus import read_rows, write_shards
from tests.servers import WebServer

HERE = Path(__file__).parent
OPTIONS = {
    "global_batch_size": 30,
    "shuffle_seed": 3,
    "mlm": True,
    "position_ids": True,
    "document_ids": True,
}


@pytest.fixture(scope="module")
def ragged(tmp_path_factory, small, texts, bert):
    """A dataset with short rows, and a tokenizer that has a mask token."""
    folder = tmp_path_factory.mktemp("ragged")
    places = {"input": write_shards(folder / "in", texts), "output": folder / "out"}
    changes = {"tokenizer": bert, "eos": "[SEP]", "packing": "truncate", "seq_length": 128}
    pipeline.build(pipeline.Settings(**small | places | changes))
    return folder / "out"


def take(loader, steps):
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    batches = itertools.islice(epochs, steps)
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]


def test_by_default_an_epoch_is_the_stored_batches(ragged):
    loader = build_dataloader(ragged)
    assert isinstance(loader, torch.utils.data.DataLoader)
    random_state = torch.get_rng_state()
    batches = list(loader)
    assert torch.equal(random_state, torch.get_rng_state())
    assert (len(batches), loader.epoch) == (len(loader), 1)
    kinds = {name: tensor.dtype for name, tensor in batches[0].items()}
    assert kinds == dict.fromkeys(["input_ids", "attention_mask", "labels"], torch.int64)
    rows = [row[row != -100].tolist() for batch in batches for row in batch["labels"]]
    assert rows == read_rows(ragged)


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=["forked", "persistent", "spawned"],
)
def test_workers_change_neither_batches_nor_state(ragged, workers):
    dataset = Dataset(ragged)
    plain = build_dataloader(dataset, **OPTIONS)
    expected = take(plain, 4)
    state = plain.state_dict()
    expected += take(plain, 10)
    loader = build_dataloader(dataset, **OPTIONS, **workers)
    assert take(loader, 4) == expected[:4]
    assert loader.state_dict() == state
    assert take(loader, 10) == expected[4:]
    assert loader.epoch == 1
    loader.load_state_dict(state)
    assert take(loader, 2) == expected[4:6]


def test_two_gloo_ranks_take_over_from_one_process_and_hand_back(ragged, tmp_path):
    expected = take(build_dataloader(ragged, **OPTIONS), 16)
    before, after = (build_dataloader(ragged, **OPTIONS) for _ in range(2))
    take(before, 3)
    with WebServer(ragged) as server:
        plan = {"folder": str(tmp_path), "url": server.url, "steps": 10, "options": OPTIONS}
        plan = json.dumps(plan | {"state": before.state_dict()})
        loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        ranks = [
            subprocess.Popen([sys.executable, HERE / "run_rank.py", rank, plan], env=loopback)
            for rank in "01"
        ]
        try:
            assert [rank.wait(120) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
    (batches, state), other = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert (batches, state) == other
    after.load_state_dict(state)
    assert batches + take(after, 3) == expected[3:]
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("cache/*.range")) <= 20_000


def test_a_launchers_variables_give_the_rank_before_the_group_exists(ragged, monkeypatch):
    (whole,) = take(build_dataloader(ragged), 1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert take(build_dataloader(ragged), 1)[0]["labels"] == whole["labels"][2:]
    assert take(build_dataloader(ragged, rank=0, world_size=1), 1) == [whole]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "give shuffle_seed"),
        ({"rank": 0}, "both or neither"),
        ({"cache_dir": "cache"}, r"Dataset\(path, cache_dir="),
        ({"split": "validation"}, "give it to Dataset"),
    ],
)
def test_options_that_cannot_work_are_refused(ragged, options, message):
    with pytest.raises(UsageError, match=message):
        build_dataloader(Dataset(ragged), **options)


def test_the_example_resumes_with_the_same_losses(ragged):
    example = HERE.parent.parent / "examples/train_resume.py"
    output = subprocess.check_output([sys.executable, example, ragged], text=True, timeout=120)
    assert "the same losses" in output
