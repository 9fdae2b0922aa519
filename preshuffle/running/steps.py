"""Runs a step on one element, in whatever process.

A step is a plain function of the job, an element (or a key and its rows) and any side inputs. It
yields its results, and among them `Keyed` rows, `Counts` and `Progress`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from preshuffle.errors import plain_errors
from preshuffle.running.exchange import Delivery, Keyed, receive, send
from preshuffle.running.run import Run

Step = Callable[..., Iterable[Any]]


@dataclass(frozen=True)
class Call:
    """A step of a job. `parking` is the folder for its parcels, unless they travel inline."""

    job: Run
    step: Step
    parking: str | None = None

    def __call__(self, element: Any, *sides: Any, once: bool = False) -> Iterator[Any]:
        """Yields what the step does, but parcels for keyed rows. `once` rules out a retry."""
        delivered, tables = isinstance(element, Delivery), itertools.count()
        with plain_errors(self.job.settings):
            arguments = (element.key, receive(element, discard=once)) if delivered else (element,)
            for output in self.step(self.job, *arguments, *sides):
                if isinstance(output, Keyed):
                    yield from send(output, self.parking, f"{arguments[0]!r} {next(tables)}")
                else:
                    yield output
