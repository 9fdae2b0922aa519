"""A PyTorch loader for a dataset. docs/loading.md is its manual."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from preshuffle.errors import UsageError
from preshuffle.formats.layout import Split
from preshuffle.loading.cursor import Cursor
from preshuffle.loading.dataset import Dataset
from preshuffle.loading.feed import Feed
from preshuffle.loading.settings import BatchSettings, OrderSettings, RankSettings

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "preshuffle.torch needs PyTorch; pip install 'preshuffle[torch]'", name="torch"
    ) from None

__all__ = ["Loader", "build_dataloader"]

# Options of DataLoader that would change which rows come when, and those that belong to Dataset.
_REFUSED = {
    "batch_size": "give global_batch_size or micro_batch_size",
    "shuffle": "give shuffle_seed",
    **dict.fromkeys(["sampler", "batch_sampler", "in_order"], "the loader keeps the order itself"),
    **{
        name: f"give preshuffle.Dataset(path, {name}=...) in place of the path"
        for name in ("cache_dir", "cache_limit", "retries", "parent")
    },
}


class Loader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """A DataLoader that knows how far it has come. `build_dataloader` makes one.

    A loop over it goes from the current position to the end of the epoch. `len` counts the batches,
    or the micro-batches, of a whole epoch.
    """

    # Accelerate's `prepare` then returns the loader as it is, which is already this rank's, and its
    # `save_state` and `load_state` carry the position.
    _is_accelerate_prepared = use_stateful_dataloader = True

    def __init__(
        self, feed: Feed, *, device: "torch.device | str | int | None" = None, **options: Any
    ) -> None:
        self._cursor, self._device = Cursor(feed), device
        # Else each loop draws from the global generator, and a resumed run gets other dropout.
        options.setdefault("generator", torch.Generator())
        super().__init__(feed, batch_size=None, sampler=self._cursor, **options)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = self._cursor.follow(super().__iter__())
        return batches if self._device is None else map(self._on_device, batches)

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        place = {"device": self._device, "non_blocking": self.pin_memory}
        return batch | {name: v.to(**place) for name, v in batch.items() if torch.is_tensor(v)}

    @property
    def accumulation_steps(self) -> int:
        """The micro-batches in the step under way. A stage of another batch size changes it."""
        return self._cursor.stage.parts

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.position.epoch

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last whole step handed over, the same on every rank."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop start at a saved position, without reading what lies before it."""
        self._cursor.load_state_dict(state)


def build_dataloader(
    path: str | os.PathLike[str] | Dataset,
    global_batch_size: int | None = None,
    *,
    split: Split | None = None,
    source: str | None = None,
    micro_batch_size: int | None = None,
    start_step: int | None = None,
    drop_last: bool = True,
    shuffle_seed: int | None = None,
    shuffle_window: int = 8,
    pad_to_multiple_of: int = 1,
    position_ids: bool = False,
    document_ids: bool = False,
    isolate_documents: bool = False,
    flatten: bool = False,
    shift_labels: bool = False,
    mlm: bool = False,
    mlm_probability: float = 0.15,
    mlm_seed: int = 0,
    pad_id: int | None = None,
    eos_id: int | None = None,
    mask_id: int | None = None,
    vocab_size: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int = 0,
    read_ahead: int = 2,
    device: "torch.device | str | int | None" = None,
    **options: Any,
) -> Loader:
    """Returns a loader of this rank's share of each global batch.

    A batch is a dict of int64 tensors: `input_ids`, `attention_mask` and unshifted `labels`. The
    global batches do not depend on `world_size` or `num_workers`.

    Args:
        path: A folder or URL, or a `preshuffle.Dataset`, which takes the options for a local
            cache, retries and time-outs.
        global_batch_size: Rows in one step, over all ranks. By default, each stage's batch size.
        split: "train", the default, or "validation".
        source: Only the validation rows of this source, in a build with --validation-by-source.
        micro_batch_size: Hand over this rank's share of a step in batches of so many rows, for
            gradient accumulation. `accumulation_steps` of them make a step.
        start_step: Begin after so many steps, counted through the epochs. None of them is read.
        drop_last: Leave out the rows at an epoch's end that do not fill a global batch.
        shuffle_seed: Give each epoch an order of its own. By default all have the stored order.
        shuffle_window: How many stored batches mix their rows in that shuffle.
        pad_to_multiple_of: Round the width, that of the global batch's longest row, up to this.
        position_ids: Add each token's position within its document, or its part in this row. This
            alone does not keep attention within documents.
        document_ids: Add the number of each token's document within its row; -1 for padding.
        isolate_documents: Make batches with which a model of transformers attends only within each
            document, and predicts no document from another. They have no `attention_mask`.
        flatten: The same, with all rows joined into one and no padding.
        shift_labels: Keep the last column from the model, and add each position's next token as
            `shift_labels`. Rows of 2,049 tokens then fill 2,048 positions.
        mlm: Pick tokens to predict: 80% of them become the mask, 10% a random id, 10% stay.
        mlm_probability: The chance that a token is picked. Special tokens never are.
        mlm_seed: Chooses the picks, which differ from epoch to epoch.
        pad_id, eos_id, mask_id, vocab_size: Replace what the dataset's tokenizer says.
        rank, world_size: By default from `torch.distributed`, or else RANK and WORLD_SIZE.
        num_workers: Processes that make batches, as in DataLoader.
        read_ahead: Steps that each of them, or this process, fetches and decodes in advance.
        device: Move the tensors there.
        options: Passed to DataLoader, such as `pin_memory` or `persistent_workers`.
    """
    for name in options.keys() & _REFUSED:
        raise UsageError(f"{name} is not an option of build_dataloader; {_REFUSED[name]}")
    dataset = path if isinstance(path, Dataset) else Dataset(path, split or "train")
    if split not in (None, dataset.split):
        raise UsageError(f"split is {split!r}, but the dataset is {dataset}; give it to Dataset")
    if (rank is None) != (world_size is None):
        raise UsageError("only one of rank and world_size is given; give both or neither")
    if rank is None or world_size is None:
        rank, world_size = _rank_and_world_size()
    order = OrderSettings(
        global_batch_size=global_batch_size,
        source=source,
        drop_last=drop_last,
        shuffle_seed=shuffle_seed,
        shuffle_window=shuffle_window,
    )
    batch = BatchSettings(
        pad_to_multiple_of=pad_to_multiple_of,
        position_ids=position_ids,
        document_ids=document_ids,
        isolate_documents=isolate_documents,
        flatten=flatten,
        shift_labels=shift_labels,
        mlm=mlm,
        mlm_probability=mlm_probability,
        mlm_seed=mlm_seed,
        pad_id=pad_id,
        eos_id=eos_id,
        mask_id=mask_id,
        vocab_size=vocab_size,
    )
    run = RankSettings(
        rank=rank,
        world_size=world_size,
        num_workers=num_workers,
        read_ahead=read_ahead,
        micro_batch_size=micro_batch_size,
    )
    feed = Feed(dataset, order, batch, run)
    loader = Loader(feed, device=device, num_workers=num_workers, **options)
    if start_step is not None:
        loader._cursor.seek(start_step)
    return loader


def _rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
