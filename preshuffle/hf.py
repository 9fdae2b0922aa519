"""A dataset as the inputs of Hugging Face's Trainer. docs/training.md is its manual."""

import copy
import dataclasses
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

    They are `args`, `train_dataset`, `eval_dataset` (None without a validation split) and
    `data_collator`. `args` is a copy, with sequential sampling and the gradient accumulation that
    makes a step one stored batch.

    `path` is a folder, a URL or a `preshuffle.Dataset`. The options are those of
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
    collator = _SampleCollator(Collator(train, settings))
    args = _in_stored_order(args, train)
    readers = _data_ranks(args) * max(1, args.dataloader_num_workers)
    evaluation = None
    if args.do_eval or (train.manifest and "validation" in train.manifest.splits):
        validation = other_split(train, "validation")
        evaluation = Samples(validation, readers * args.eval_batch_size, training=False)
    return {
        "args": args,
        "train_dataset": Samples(train, readers * args.train_batch_size, training=True),
        "eval_dataset": evaluation or None,
        "data_collator": collator,
    }


def _in_stored_order(args: "TrainingArguments", train: Dataset) -> "TrainingArguments":
    if args.auto_find_batch_size:
        raise UsageError(
            "auto_find_batch_size would change the rows of a step; set per_device_train_batch_size"
        )
    # One process drives several GPUs if it was not started by a launcher.
    devices, size = _data_ranks(args) * max(1, args.n_gpu), args.per_device_train_batch_size
    steps = accumulation(train.batch_size, devices, size, "per_device_train_batch_size")
    if args.gradient_accumulation_steps not in (1, steps):
        warn(
            f"gradient_accumulation_steps is now {steps}, not {args.gradient_accumulation_steps}, "
            f"so that a step is one stored batch of {train.batch_size:,} rows"
        )
    batches = train.num_rows // train.batch_size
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
