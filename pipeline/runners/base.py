"""What every runner offers."""

import abc
import argparse
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from preshuffle.running.run import Run

if TYPE_CHECKING:
    from transforms.steps import JobPipeline

# Paths and URLs, by the flag that named them.
Places = Mapping[str, Sequence[str]]


class Runner(abc.ABC):
    # Whether all workers are on this machine, and end when the run does.
    local = False
    # Whether steps run in this process, which hands them to the pool.
    pooled = False

    @abc.abstractmethod
    def new_pipeline(self, job: Run) -> "JobPipeline": ...

    @abc.abstractmethod
    def run(self, root: "JobPipeline") -> Any:
        """Runs the graph to its end, and returns Beam's result.

        A step's PreshuffleError is raised here as it was raised there.
        """

    def ran(self, result: Any) -> bool:
        """Says whether the job ran, or was only written down for later."""
        return True


def flag_value(beam_args: Sequence[str], name: str, default: str) -> str:
    """Reads one of Beam's flags without importing Beam."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}", dest="value", nargs="?", const="", default=default)
    return str(parser.parse_known_args(beam_args)[0].value)


@contextlib.contextmanager
def import_beam() -> Iterator[None]:
    """Imports Beam, quietly. A signal waits until the block ends, as an import can swallow it."""
    with signals_held():
        import transforms  # noqa: F401

        yield


@contextlib.contextmanager
def signals_held(on_first: Callable[[], None] | None = None) -> Iterator[None]:
    """Holds Ctrl-C and SIGTERM back until the block ends.

    With `on_first`, that is called at the first signal, and the second is not held.
    """
    received: list[int] = []

    def hold(number: int, _: object) -> None:
        if on_first and received:
            raise KeyboardInterrupt
        received.append(number)
        if on_first:
            on_first()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for each in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, each, signal.signal(each, hold))
        yield
    for number in received[:1]:
        signal.raise_signal(number)
