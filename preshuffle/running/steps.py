"""Runs a step on one element, in whatever process.

A step is a plain function of the job, an element (or a key and its rows) and any side inputs. It
yields its results, and among them `Keyed` rows, `Counts` and `Progress`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from preshuffle.errors import plain_errors
from preshuffle.running.exchange import Delivery, Keyed, Outbox, receive
from preshuffle.running.references import resolved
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
        job = self.job
        with plain_errors(job.settings):
            if isinstance(element, Delivery):
                arguments: tuple[Any, ...] = element.key, receive(element, discard=once)
            else:
                arguments = (resolved(element),)
            outbox = None
            for output in self.step(job, *arguments, *map(resolved, sides)):
                if not isinstance(output, Keyed):
                    yield output
                    continue
                if outbox is None:
                    name = f"{self.step.__name__} {arguments[0]!r}"
                    outbox = Outbox(name, self.parking, job.relay_bytes)
                yield from outbox.send(output)
