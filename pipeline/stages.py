"""Turns the `stages:` of a config file into the settings of one build after another."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from preshuffle.building.settings import Settings
from preshuffle.errors import UsageError

_NAME = re.compile(r"\w[\w.-]{0,99}")
# The file's order gives the first three, and all stages share the others.
_NOT_OF_ONE_STAGE = ("after", "stage", "output", "work_dir")
_LENGTHS = ("steps", "tokens")


class Run(NamedTuple):
    """Each stage is built into a folder within `output`."""

    output: str
    stages: list[Settings]


def overridden(common: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Either of steps and tokens takes the place of the other."""
    replaced = _LENGTHS if own.keys() & _LENGTHS else ()
    return {name: value for name, value in common.items() if name not in replaced} | dict(own)


def plan_run(common: Mapping[str, Any], stages: Sequence[Mapping[str, Any]]) -> Run:
    """A common `after` and `from_step` are those of the first stage."""
    from preshuffle import storage

    folder, found = Settings(output=common.get("output", "")).output, list[Settings]()
    for number, stage in enumerate(stages, 1):
        own, name = {key: value for key, value in stage.items() if key != "name"}, stage.get("name")
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(
                f"stage {number} needs a `name` for its folder, of letters, digits, - and _"
            )
        if name.casefold() in (str(each.stage).casefold() for each in found):
            raise UsageError(f"two stages are named {name!r}; rename one")
        for key in own.keys() & _NOT_OF_ONE_STAGE:
            key = key.replace("_", "-")
            raise UsageError(f"stage {name} sets {key}, which is for the whole run; move it out")
        places: dict[str, Any] = {"stage": name, "output": storage.join(folder or ".", name)}
        if found:
            places["after"] = found[-1].output
        usual = {**common, "from_step": None} if found else common
        try:
            found.append(Settings(**overridden(usual, own) | places))
        except UsageError as error:
            raise UsageError(f"stage {name}: {error}") from None
    return Run(folder, found)
