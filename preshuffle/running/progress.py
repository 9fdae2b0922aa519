"""Lets a step say how far it is, without knowing who listens. Nothing depends on these figures."""

from collections.abc import Callable
from typing import Literal, NamedTuple

Stage = Literal["read", "tokenize", "plan", "cut", "assemble", "write"]


class Progress(NamedTuple):
    """Work done in a stage since its last report, or work found for it to do."""

    stage: Stage
    done: int = 0
    found: int = 0


Listener = Callable[[Progress], None]
_listener: Listener | None = None


def listen(listener: Listener | None) -> None:
    """Sends this process's reports to `listener`."""
    global _listener
    _listener = listener


def report(stage: Stage, *, done: int = 0, found: int = 0) -> None:
    if _listener is not None:
        _listener(Progress(stage, done, found))
