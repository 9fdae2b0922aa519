"""What the Flex Template's launcher runs: a build, given every parameter as `--name=text`.

The launcher's own flags make Beam write a job file, which Dataflow runs after this has exited.
"""

import json
import sys
from collections.abc import Iterator, Sequence

import pipeline
from pipeline import flags
from preshuffle import PreshuffleError, UsageError
from preshuffle.options import Option, options


def launch(arguments: Sequence[str]) -> None:
    known = {f"--{each.name}": each for each in options(pipeline.Settings)}
    ours: list[str] = []
    # Not checked, as the command line's are: a newer launcher may add flags that Beam ignores.
    for_beam: list[str] = []
    for argument in arguments:
        flag, _, text = argument.partition("=")
        if flag in known:
            ours += [f"{flag}={value}" for value in values(known[flag], text)]
        elif flag == "--config":
            ours += [argument] if text else []
        else:
            for_beam.append(argument)
    parser = flags.Parser(prog="preshuffle build")
    settings, from_config = flags.parse_job(parser, pipeline.Settings, ours)
    if pipeline.build(settings, [*from_config, *for_beam]) is not None:
        raise UsageError(f"{settings.output} is already built, so there is no job to launch")


def values(option: Option, text: str) -> Iterator[str]:
    """Yields what one parameter stands for. A blank field leaves the setting alone."""
    # A glob may begin with a bracket too, but hardly with a bracket and a quote.
    if option.repeats and "".join(text.split()).startswith('["'):
        try:
            yield from map(str, json.loads(text))
        except ValueError:
            raise UsageError(f'{option.name} is not a JSON list like ["a", "b"]: {text}') from None
    elif text:
        yield text


if __name__ == "__main__":
    try:
        launch(sys.argv[1:])
    except PreshuffleError as error:
        print(f"preshuffle: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
