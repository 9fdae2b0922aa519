"""A dataset as the inputs of Hugging Face's Trainer. docs/training.md is its manual."""

import copy
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from preshuffle.errors import UsageError
from preshuffle.loading.collating import Collator
from preshuffle.loading.dataset import Dataset, other_split
from preshuffle.loading.samples import Sample, Samples, join_samples
from preshuffle.loading.settings import BatchSettings, accumulation
from preshuffle.messages import warn

try:
    import accelerate  # noqa: F401
    import torch
except ModuleNotFoundError as error:
    if error.name not in ("accelerate", "torch"):
        raise
    raise ModuleNotFoundError(
        "preshuffle.hf needs PyTorch and Accelerate; pip install 'preshuffle[hf]'", name=error.name
    ) from None

if TYPE_CHECKING:
    from transformers import TrainingArguments

__all__ = ["trainer_inputs"]

# With other values, Trainer would shuffle, reorder, leave out or repeat rows.
_IN_ORDER = {
    "train_sampling_strategy": "sequential",
    "dataloader_in_order": True,
    "dataloader_drop_last": False,
    "ignore_data_skip": False,
}
_DEALT_IN_TURN = {"split_batches": False, "dispatch_batches": False, "even_batches": True}


def trainer_inputs(
    path: str | os.PathLike[str] | Dataset,
    args: "TrainingArguments",
    *,
    start_step: int | None = None,
    isolate_documents: bool = False,
    flatten: bool = False,
    shift_labels: bool = False,
    position_ids: bool = False,
    pad_to_multiple_of: int = 1,
    pad_id: int | None = None,
    eos_id: int | None = None,
) -> dict[str, Any]:
    """Returns the arguments with which a Trainer takes stored batch k at optimizer step k.

        trainer = transformers.Trainer(model=model, **trainer_inputs("out/", args))

    They are `args`, `train_dataset`, `eval_dataset` and `data_collator`. `args` is a copy, with
    sequential sampling and the gradient accumulation that makes a step one stored batch.
    `eval_dataset` is None without a validation split, and a dict if that is built by source.
    With `start_step`, the Trainer's first step takes that stored batch.

    `path` is a folder, a URL or a `preshuffle.Dataset`. The other options are those of
    `preshuffle.torch.build_dataloader`.
    """
    train = path if isinstance(path, Dataset) else Dataset(path)
    if train.split != "train":
        raise UsageError(f"{train} is not the train split; give that, and the other is found too")
    settings = BatchSettings(
        isolate_documents=isolate_documents,
        flatten=flatten,
        shift_labels=shift_labels,
        position_ids=position_ids,
        pad_to_multiple_of=pad_to_multiple_of,
        pad_id=pad_id,
        eos_id=eos_id,
    )
    # A row of `truncate` is one document, which the others' way to find documents also shows.
    packed = [s.manifest for s in train.stages if s.manifest.settings.get("packing") != "truncate"]
    collator = _SampleCollator(Collator(train, packed[-1] if packed else train.manifest, settings))
    if shift_labels and args.label_smoothing_factor:
        raise UsageError("Trainer's label smoothing ignores shift_labels; drop one of the two")
    rows, batch_size = _steps_of_one_size(train, start_step, args.max_steps)
    args = _in_stored_order(args, len(rows) // batch_size, batch_size)
    readers = _data_ranks(args) * max(1, args.dataloader_num_workers)
    evaluation: Samples | dict[str, Samples] | None = None
    if args.do_eval or any("validation" in stage.manifest.splits for stage in train.stages):
        held_out = other_split(train, "validation")
        samples = functools.partial(Samples, held_out._segments, readers=readers, in_order=False)
        by_source = {
            name or "unnamed": samples(uids) for name, uids in held_out.source_uids.items()
        }
        evaluation = by_source or samples(range(held_out.num_rows))
    return {
        "args": args,
        "train_dataset": Samples(train._segments, rows, readers, in_order=True),
        "eval_dataset": evaluation,
        "data_collator": collator,
    }


def _steps_of_one_size(train: Dataset, start: int | None, max_steps: int) -> tuple[range, int]:
    """Returns the rows of the whole batches from `start` on, and the size of those."""
    segments = train._segments
    start = segments.batches.start if start is None else start
    if start not in segments.batches:
        held = segments.batches
        raise UsageError(f"start_step is {start!r}; give one from {held[0]:,} to {held[-1]:,}")
    size, first = segments.at_batch(start).batch_size, segments.rows_before(start)
    for other in (s for s in segments.all if s.rows.start > first and s.batch_size != size):
        if not 0 < max_steps <= (steps := other.batches.start - start):
            raise UsageError(
                f"the batch size changes from {size:,} to {other.batch_size:,} rows at step "
                f"{other.batches.start:,}, which a Trainer cannot follow; set max_steps={steps}, "
                f"then go on with a new Trainer and start_step={other.batches.start}"
            )
        return range(first, other.rows.start), size
    return range(first, train.num_rows - (train.num_rows - first) % size), size


def _in_stored_order(
    args: "TrainingArguments", batches: int, batch_size: int
) -> "TrainingArguments":
    if args.auto_find_batch_size:
        raise UsageError(
            "auto_find_batch_size would change the rows of a step; set per_device_train_batch_size"
        )
    # One process drives several GPUs if it was not started by a launcher.
    devices, size = _data_ranks(args) * max(1, args.n_gpu), args.per_device_train_batch_size
    steps = accumulation(batch_size, devices, size, "per_device_train_batch_size")
    if args.gradient_accumulation_steps not in (1, steps):
        warn(
            f"gradient_accumulation_steps is now {steps}, not {args.gradient_accumulation_steps}, "
            f"so that a step is one stored batch of {batch_size:,} rows"
        )
    if (args.max_steps > batches) if args.max_steps > 0 else args.num_train_epochs > 1:
        warn(
            f"after step {batches:,} the run will repeat the stored batches, and trace and find "
            "know only of the first pass; set num_train_epochs=1, or build with --steps"
        )
    config = copy.deepcopy(args.accelerator_config)
    vars(config).update(_DEALT_IN_TURN)
    (config.gradient_accumulation_kwargs or {}).pop("num_steps", None)
    return dataclasses.replace(
        args, gradient_accumulation_steps=steps, accelerator_config=config, **_IN_ORDER
    )


def _data_ranks(args: "TrainingArguments") -> int:
    sharing = args.parallelism_config.non_data_parallel_size if args.parallelism_config else 1
    return int(args.world_size // sharing)


class _SampleCollator:
    def __init__(self, collator: Collator) -> None:
        self._collator = collator

    def __call__(self, samples: Sequence[Sample]) -> Any:
        rows = join_samples(samples)
        batch = self._collator.collate(rows, np.arange(len(rows)), int(rows.lengths.max()), 0)
        return torch.utils.data.default_convert(batch)
