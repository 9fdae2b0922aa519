"""One module per command. Each has `add_arguments(parser)` and `run(parser, arguments)`.

A module's docstring is its help. Heavy imports wait until `run`, so that help is instant.
"""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from preshuffle.messages import inert

if TYPE_CHECKING:
    from pipeline.run_build import Outcome

Facts = Iterable[tuple[str, str]]
NOT_RUN = "The job was written down for a later launch; nothing has run yet."


def print_facts(heading: str, facts: Facts) -> None:
    print(inert(heading))
    for label, line in facts:
        print(inert(f"  {label:14}{line}"))


def write_files(output: str, job: Callable[[], Facts | None]) -> None:
    """Runs a job under a progress display, then prints the facts that it returns."""
    from pipeline.display import show_progress

    began = time.monotonic()
    with show_progress():
        facts = job()
    if facts is None:
        print(NOT_RUN)
    else:
        print_facts(f"Wrote {output} in {time.monotonic() - began:.1f} s.", facts)


def write_dataset(output: str, job: Callable[[], "Outcome"]) -> None:
    """Runs a job under a progress display, then sums up the dataset."""
    from pipeline.display import show_progress
    from pipeline.summary import summarize
    from preshuffle.formats.card import card_advice

    began = time.monotonic()
    with show_progress():
        manifest, already_built = job()
    if manifest is None:
        print(NOT_RUN)
    elif already_built:
        print_facts(f"{output} is already built: nothing to do.", summarize(manifest))
    else:
        print_facts(f"Built {output} in {time.monotonic() - began:.1f} s.", summarize(manifest))
        if advice := card_advice(output, manifest):
            print(inert(advice))
