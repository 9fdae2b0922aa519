"""The suite that builds from one large tar archive, and from one large Arrow file."""

import io
import json
import tarfile

import pyarrow as pa

from benchmarks import corpora

COPIES = 2


def _texts_by_shard(home):
    for copy in range(COPIES):
        for shard in corpora.shards_of(corpora.mixed(home)):
            lines = corpora.read_lines(shard)
            yield [f"Copy {copy}\n{json.loads(line)['text']}" for line in lines]


@corpora.made_once
def two_gigabytes(home, folder):
    """The mixed corpus twice: with a member for each document, and in batches as `datasets` has."""
    schema = pa.schema({"text": pa.string()})
    with (
        tarfile.open(folder / "all.tar", "w") as archive,
        pa.ipc.new_stream(folder / "all.arrow", schema) as stream,
    ):
        for shard, texts in enumerate(_texts_by_shard(home)):
            stream.write_table(pa.table([texts], schema), max_chunksize=1000)
            for number, text in enumerate(map(str.encode, texts)):
                member = tarfile.TarInfo(f"{shard}/{number}.txt")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))


def containers(bench):
    """A tar archive and an Arrow file of 2 GB."""
    folder = two_gigabytes(bench.home)
    for name, flags in ("all.tar", ["--doc-boundary", "file"]), ("all.arrow", []):
        run = bench.build(folder / name, *flags)
        bench.record(f"{name}: GB", (folder / name).stat().st_size / 1e9)
        bench.record(f"{name}: seconds", run.seconds)
        bench.record(f"{name}: peak memory, GB", run.memory / 1e9, at_most=1.5)
