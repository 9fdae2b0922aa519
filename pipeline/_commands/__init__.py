"""One module per command. Each has `add_arguments(parser)` and `run(parser, arguments)`.

A module's docstring is its help. Heavy imports wait until `run`, so that help is instant.
"""

from collections.abc import Iterable

from preshuffle._terminal import inert


def print_facts(heading: str, facts: Iterable[tuple[str, str]]) -> None:
    print(inert(heading))
    for label, line in facts:
        print(inert(f"  {label:14}{line}"))
