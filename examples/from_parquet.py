"""Builds from Beam's own Parquet reader: from_parquet.py GLOB OUTPUT [Beam's flags]"""

import sys

import apache_beam as beam

import pipeline
import transforms

pattern, output, *beam_args = sys.argv[1:]
fields = {"text_field": "content", "source_field": "site", "id_field": "url"}
settings = pipeline.Settings(output=output, seq_length=128, batch_size=8, **fields)
job = pipeline.prepare(settings)
with pipeline.make_pipeline(job, beam_args) as root:
    (
        root
        | beam.Create([pattern])
        | beam.io.ReadAllFromParquet(with_filename=True)
        | transforms.ToDocuments(job)
        | transforms.TokenizeDocuments(job)
        | transforms.WriteDataset(job)
    )
