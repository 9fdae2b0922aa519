"""The settings of a build, put together from the groups that each stage owns."""

from dataclasses import dataclass

from preshuffle.filtering.settings import FilterSettings
from preshuffle.options import Group, option
from preshuffle.planning.settings import RecipeSettings
from preshuffle.reading.settings import InputSettings, ReadSettings
from preshuffle.tokenizing.settings import EngineSettings, TokenizerSettings


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Group):
    """Output."""

    output: str = option("", "The folder or bucket URL to write the dataset to.", metavar="DIR")
    overwrite: bool = option(
        False, "Replace a finished dataset. The old one stays whole until the new one is ready."
    )
    detokenized: bool = option(False, "Also write each row as text, to detokenized/.")


@dataclass(frozen=True, kw_only=True)
class LabelSettings(Group):
    """Labels."""

    source_field: str | None = option(
        None,
        "The field that names a document's source, such as meta.pile_set_name. Without it, the "
        "source is the NAME of --input NAME=PATH.",
        metavar="FIELD",
    )
    id_field: str | None = option(
        None, "A field, such as id or url, to record for each document.", metavar="FIELD"
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings(Group):
    """How the job runs (none of these changes the result)."""

    workers: int | None = option(
        None, "Processes on this machine. Default: all usable cores.", minimum=1, maximum=1024
    )
    work_dir: str | None = option(
        None,
        "Keep tokenized text here, so that a build with another seed, length or batch size need "
        "not tokenize again. Default: a hidden folder in the output, removed on success.",
        metavar="DIR",
    )
    partitions: int | None = option(
        None,
        "Pieces in which the document index is sorted. Default: chosen from its size.",
        minimum=1,
        maximum=2**20,
    )
    block_size: float | None = option(
        None,
        "MiB of input whose tokens are stored together. Default: 32 here, 256 on a cluster.",
        metavar="MIB",
        minimum=0.000001,
        maximum=1024,
    )
    part_size: float | None = option(
        None,
        "MiB of rows that a worker assembles at once. Default: 32 here, 256 on a cluster.",
        metavar="MIB",
        minimum=0.000001,
        maximum=1024,
    )


@dataclass(frozen=True, kw_only=True)
class Settings(
    InputSettings,
    OutputSettings,
    RecipeSettings,
    TokenizerSettings,
    ReadSettings,
    LabelSettings,
    FilterSettings,
    RunSettings,
    EngineSettings,
):
    """Every setting of a build, by keyword: `--seq-length 1024` is `seq_length=1024`.

    A value that cannot work raises UsageError. docs/settings.md lists them all.
    """


# What a block holds depends on these and the tokenizer; the dataset, on DATA_GROUPS.
BLOCK_GROUPS: tuple[type[Group], ...] = (ReadSettings, LabelSettings, FilterSettings)
DATA_GROUPS: tuple[type[Group], ...] = (RecipeSettings, TokenizerSettings, *BLOCK_GROUPS)
