"""Numbers all blocks and records in input order, once every task is finished."""

from collections.abc import Iterable

import msgspec

from preshuffle.building.blocks import Block
from preshuffle.building.job import Job
from preshuffle.building.tokenize import Tokenized
from preshuffle.errors import DataError
from preshuffle.running import progress


class PlacedBlock(msgspec.Struct, frozen=True, array_like=True):
    block: Block
    number: int
    first_document: int


class Census(msgspec.Struct, frozen=True, kw_only=True):
    blocks: list[PlacedBlock]
    records: int
    tokens: int


def take_census(job: Job, tasks: Iterable[Tokenized]) -> Census:
    tasks = list(tasks)
    found = [(task.first_shard, block) for task in tasks for block in task.receipt.blocks]
    found.sort(key=lambda each: (each[0], each[1].number, each[1].name))
    placed: list[PlacedBlock] = []
    records = 0
    for _, block in found:
        placed.append(PlacedBlock(block, len(placed), records))
        records += block.records
    if not records:
        raise DataError("the input holds no documents; check --input")
    fields = {path for task in tasks for path in task.receipt.fields_found}
    settings = job.settings
    for flag, path in [
        ("--source-field", settings.source_field),
        ("--id-field", settings.id_field),
    ]:
        if path and path not in fields:
            raise DataError(f"no record has the field {path!r}; check {flag}")
    progress.report("plan", found=3 * records)
    return Census(blocks=placed, records=records, tokens=sum(block.tokens for _, block in found))
