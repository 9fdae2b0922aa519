"""How far training has come: the loader's only state."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from preshuffle.errors import UsageError
from preshuffle.loading.feed import Feed, Position
from preshuffle.loading.settings import at_least

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _State(msgspec.Struct, frozen=True):
    epoch: _Count
    row: _Count
    # What the order depends on. A position means nothing in another order.
    dataset: str
    shuffle_seed: int | None
    shuffle_window: int | None


class Cursor:
    """Iterates over the steps left in the epoch, and moves only as batches are handed over.

    Workers run ahead of the training loop, so their progress must not count. A step counts once
    all its micro-batches are handed over.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.position = Position(0, 0)
        self._loop = 0

    def __len__(self) -> int:
        return len(self._feed.step_rows(0)) * self._feed.parts

    def __iter__(self) -> Iterator[Position]:
        epoch, rows = self.position.epoch, self._feed.step_rows(self.position.row)
        return (Position(epoch, row, part) for row in rows for part in range(self._feed.parts))

    def seek(self, step: int) -> None:
        """Moves to where a run stands after `step` steps, of any number of epochs."""
        dataset, rows = self._feed.dataset, self._feed.step_rows(0)
        # A bare folder may begin later in the run.
        first, within = divmod(dataset.first_batch * dataset.batch_size, rows.step)
        if within:
            raise UsageError(f"{dataset} begins within a step of {rows.step} rows; drop start_step")
        at_least(first, start_step=step)
        epoch, rank = divmod(int(step) - first, len(rows))
        self._move(epoch, rows[rank])

    def follow(self, batches: Iterable[T]) -> Iterator[T]:
        """Yields `batches`, which are those of this cursor's steps, and moves past each."""
        self._loop += 1
        return self._follow(iter(batches), self._loop)

    def _follow(self, batches: Iterator[T], loop: int) -> Iterator[T]:
        # Checked before a batch is taken: persistent workers serve old and new loops alike.
        parts = itertools.cycle(reversed(range(self._feed.parts)))
        size = self._feed.order.global_batch_size
        while loop == self._loop:
            if (batch := next(batches, None)) is None:
                return
            if next(parts) == 0:
                self._move(self.position.epoch, self.position.row + size)
            yield batch
        raise UsageError(
            "the loader was iterated anew or given a state during this loop; "
            "leave the loop and start another"
        )

    def state_dict(self) -> dict[str, Any]:
        dataset, order = self._feed.dataset, self._feed.order
        if dataset.manifest:
            identity = dataset.manifest.splits[dataset.split].content_hash
        else:
            identity = f"{dataset.num_rows} rows from batch {dataset.first_batch}"
        if order.shuffle_seed is None:
            state = _State(self.position.epoch, self.position.row, identity, None, None)
        else:
            identity += f" in batches of {dataset.batch_size}"
            shuffle = int(order.shuffle_seed), int(order.shuffle_window)
            state = _State(self.position.epoch, self.position.row, identity, *shuffle)
        return msgspec.structs.asdict(state)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        try:
            state = msgspec.convert(saved, _State)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"not a loader's state ({error}); give one from state_dict()"
            ) from None
        own = self.state_dict()
        for name in ("shuffle_seed", "shuffle_window", "dataset"):
            if saved[name] != own[name]:
                raise UsageError(
                    f"the state has {name} {saved[name]!r} and this loader has {own[name]!r}; "
                    f"resume with the same {name}"
                )
        if state.row > self._feed.dataset.num_rows:
            raise UsageError(
                f"the state is at row {state.row:,}, past the end of {self._feed.dataset}; "
                "count rows from the start of the epoch"
            )
        self._loop += 1
        self._move(state.epoch, state.row)

    def _move(self, epoch: int, row: int) -> None:
        self.position = (
            Position(epoch, int(row)) if self._feed.step_rows(row) else Position(epoch + 1, 0)
        )
