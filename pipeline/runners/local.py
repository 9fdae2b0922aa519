"""Runs a graph in this process."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator, Sequence

from pipeline.runners.base import Graph, Runner
from preshuffle.errors import PreshuffleError


class LocalRunner(Runner):
    local = True

    def __init__(self, beam_args: Sequence[str]) -> None:
        self._beam_args = list(beam_args)

    def run(self, graph: Graph) -> bool:
        with _interrupts_deferred():
            # Imported this late so that the pool can tokenize meanwhile.
            import apache_beam as beam
            from apache_beam.options.pipeline_options import PipelineOptions
            from apache_beam.runners.portability.fn_api_runner import FnApiRunner

            # DirectRunner by name would first try to download Prism. This is the engine it falls
            # back to.
            root = beam.Pipeline(FnApiRunner(), PipelineOptions(self._beam_args))
            graph(root)
        # Beam would log a step's error with its traceback. The caller gets it instead.
        logger = logging.getLogger("apache_beam")
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            root.run().wait_until_finish()
        except PreshuffleError as error:
            raise type(error)(str(error).partition(" [while running ")[0]) from None
        finally:
            logger.setLevel(level)
        return True


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Holds Ctrl-C until the block ends: an import can swallow a KeyboardInterrupt."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    usual = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if received:
        signal.raise_signal(signal.SIGINT)
