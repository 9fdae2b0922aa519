"""What every runner offers."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Adds transforms to the root of a Beam pipeline.
Graph = Callable[[Any], None]
# Paths and URLs, by the flag that named them.
Places = Mapping[str, Sequence[str]]


class Runner(abc.ABC):
    # Whether the graph runs in this process, which may then use a pool and park tables in files.
    local = False

    @abc.abstractmethod
    def run(self, graph: Graph) -> bool:
        """Runs the graph to its end. Returns False if it was only written down for later.

        A step's PreshuffleError is raised here as it was raised there.
        """
