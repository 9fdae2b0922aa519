"""From encoded rows to chunks."""

import apache_beam as beam
from apache_beam.pvalue import PCollection

from preshuffle.building.write import write_chunk
from transforms.steps import DatasetTransform, Inputs, RunStep


class WriteChunks(DatasetTransform):
    """Joins `parts` into staged Parquet files, given the `plan`, and emits a record of each."""

    def expand(self, inputs: Inputs) -> PCollection:
        by_chunk = (
            inputs["parts"]
            | beam.Map(lambda part: (part.chunk, part)).with_output_types(tuple[int, object])
            | beam.GroupByKey()
            | beam.MapTuple(lambda chunk, parts: (chunk, list(parts)))
        )
        return (by_chunk | RunStep(self._job, write_chunk, inputs["plan"]))["results"]
