"""Settings for the commands that stand in for other projects' scripts."""

import dataclasses
from typing import Any

from preshuffle.options import Group, option, options


def borrowed(group: type[Group], name: str, *aliases: str, **changes: Any) -> Any:
    """Declares the setting `name` of `group` again, with more spellings or another default."""
    (field,) = (each for each in dataclasses.fields(group) if each.name == name)
    return option(**{"default": field.default, **field.metadata, "aliases": aliases, **changes})


def ignored(reason: str, *aliases: str) -> Any:
    """Declares a flag that is accepted so that a script's command line works unchanged."""
    return option(None, f"Ignored: {reason}.", aliases=aliases)


def given_flags(settings: Group, group: type[Group]) -> list[str]:
    """Returns the flags of `group` that `settings` does not leave at their defaults."""
    return [each.flag for each in options(group) if getattr(settings, each.name) != each.default]
