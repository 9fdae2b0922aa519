"""Sets up the Beam runner that the user's flags ask for, and runs a graph on it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from preshuffle._errors import PreshuffleError

Graph = Callable[[Any], None]


@dataclass(frozen=True)
class Runner:
    local: bool
    beam_args: Sequence[str]

    def run(self, graph: Graph) -> bool:
        """Runs the graph to its end. Returns False if it was only written down for later."""
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        # DirectRunner by name would first try to download Prism. This is the engine it falls
        # back to.
        root = beam.Pipeline(FnApiRunner(), PipelineOptions(list(self.beam_args)))
        graph(root)
        with _own_errors():
            root.run().wait_until_finish()
        return True


def choose_runner(beam_args: Sequence[str]) -> Runner:
    return Runner(local=True, beam_args=beam_args)


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """Keeps Beam from logging a step's error with its traceback: the caller gets it instead."""
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except PreshuffleError as error:
        raise type(error)(str(error).partition(" [while running ")[0]) from None
    finally:
        logger.setLevel(level)
