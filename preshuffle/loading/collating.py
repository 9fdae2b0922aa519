"""Turns rows into a model's inputs. A row's result does not depend on the rows beside it."""

import numpy as np
from numpy.typing import NDArray

from preshuffle.arrays import Ints
from preshuffle.errors import UsageError
from preshuffle.formats.order import keyed, mix, salt
from preshuffle.loading.dataset import Dataset
from preshuffle.loading.rows import Rows, pooled
from preshuffle.loading.settings import BatchSettings

Batch = dict[str, Ints]
Flags = NDArray[np.bool_]

IGNORED = -100


class Collator:
    def __init__(self, dataset: Dataset, settings: BatchSettings) -> None:
        self._settings = settings
        manifest = dataset.manifest
        tokenizer = manifest.tokenizer if manifest else None
        self._pad_id = dataset.pad_id if settings.pad_id is None else settings.pad_id
        self._last_id, self._first_id = settings.eos_id, None
        self._mask_id, self._vocab_size = settings.mask_id, settings.vocab_size
        special = [settings.pad_id, settings.eos_id, settings.mask_id]
        self._row_is_document = bool(manifest and manifest.settings.get("packing") == "truncate")
        if manifest and self._vocab_size is None:
            self._vocab_size = manifest.splits[dataset.split].layout.highest_id + 1
        if tokenizer:
            special += [*tokenizer.special_ids, *tokenizer.prefix, *tokenizer.suffix]
            self._mask_id = tokenizer.mask_id if self._mask_id is None else self._mask_id
            if self._last_id is None and tokenizer.suffix:
                self._last_id = tokenizer.suffix[-1]
            elif self._last_id is None and tokenizer.prefix:
                self._first_id = tokenizer.prefix[0]
        self._special_ids = sorted({each for each in special if each is not None})
        self._check(dataset)

    def _check(self, dataset: Dataset) -> None:
        settings = self._settings
        marked = self._row_is_document or (self._last_id, self._first_id) != (None, None)
        if (settings.position_ids or settings.document_ids) and not marked:
            raise UsageError(f"{dataset} names no token that ends a document; give eos_id")
        if settings.mlm and self._mask_id is None:
            raise UsageError(f"mlm needs a mask token, and {dataset} names none; give mask_id")
        if settings.mlm and self._vocab_size is None:
            raise UsageError(
                f"mlm draws random ids, and {dataset} has no manifest; give vocab_size"
            )

    def collate(self, rows: Rows, numbers: Ints, longest: int, epoch: int) -> Batch:
        """Pads `rows` to hold `longest` tokens. Their `numbers` and the epoch seed the masking."""
        settings = self._settings
        width = -(-longest // settings.pad_to_multiple_of) * settings.pad_to_multiple_of
        ids = rows.padded(width, self._pad_id, np.int64)
        # From the lengths, never the ids: the padding id is often also the EOS.
        filled = rows.filled(width)
        batch = {"input_ids": ids, "attention_mask": pooled(len(rows), width, np.int64)}
        batch["attention_mask"][:] = filled
        if settings.position_ids or settings.document_ids:
            starts = self._document_starts(ids)
            if settings.position_ids:
                batch["position_ids"] = np.where(filled, _positions(starts), 0)
            if settings.document_ids:
                batch["document_ids"] = np.where(filled, starts.cumsum(axis=1) - 1, -1)
        if settings.mlm:
            batch["labels"] = self._mask(ids, filled, numbers, epoch)
        else:
            batch["labels"] = rows.padded(width, IGNORED, np.int64)
        return batch

    def _document_starts(self, ids: Ints) -> Flags:
        starts = np.ones(ids.shape, bool)
        if self._row_is_document:
            starts[:, 1:] = False
        elif self._last_id is None:
            starts[:, 1:] = ids[:, 1:] == self._first_id
        else:
            starts[:, 1:] = ids[:, :-1] == self._last_id
        return starts

    def _mask(self, ids: Ints, filled: Flags, numbers: Ints, epoch: int) -> Ints:
        """Masks `ids` in place, and returns the labels.

        Each token's draws are a hash of the seed, the epoch, its row and its column, so there is
        no generator whose state a checkpoint would have to hold.
        """
        assert self._mask_id is not None and self._vocab_size is not None
        row_keys = keyed(salt("mlm", self._settings.mlm_seed, epoch), numbers)
        keys = mix(row_keys[:, None] ^ np.arange(ids.shape[1], dtype=np.uint64))
        lucky = keys >> np.uint64(32) < round(self._settings.mlm_probability * 2**32)
        picked = lucky & filled & ~np.isin(ids, self._special_ids)
        labels = np.where(picked, ids, IGNORED)
        rest, tenth = np.divmod(mix(keys[picked]), np.uint64(10))
        random_ids = (rest % np.uint64(self._vocab_size)).astype(np.int64)
        ids[picked] = np.select([tenth < 8, tenth == 8], [self._mask_id, random_ids], ids[picked])
        return labels


def _positions(starts: Flags) -> Ints:
    """Counts from each start: [1, 0, 0, 1, 0] gives [0, 1, 2, 0, 1]."""
    columns = np.arange(starts.shape[1])
    positions: Ints = columns - np.maximum.accumulate(starts * columns, axis=1)
    return positions
