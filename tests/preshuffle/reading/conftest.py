from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from preshuffle.reading.reader import ShardReader
from preshuffle.reading.records import Records
from preshuffle.reading.settings import InputSettings, ReadSettings
from preshuffle.reading.shards import find_shards


@pytest.fixture
def read(tmp_path: Path) -> Callable[..., Records]:
    """Writes a file, reads it as a shard and returns the records of all its pieces as one."""

    def read(
        name: str,
        content: bytes | str,
        fields: Sequence[str] = (),
        whole: bool = False,
        **options: Any,
    ) -> Records:
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        settings = ReadSettings(**options)
        (shard,) = find_shards(InputSettings(input=(str(path),)), settings).shards
        # Parsed only after the scan has ended: a piece must not depend on the reader's state.
        parts = [piece.parse() for piece in list(ShardReader(shard, settings, fields, whole))]
        return Records(
            texts=[text for part in parts for text in part.texts],
            lines=[line for part in parts for line in part.lines],
            fields={key: [v for part in parts for v in part.fields[key]] for key in fields},
            whole=[record for part in parts for record in part.whole or []] if whole else None,
            rejects=[reject for part in parts for reject in part.rejects],
            repaired=sum(part.repaired for part in parts),
        )

    return read
