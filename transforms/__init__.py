"""The build as Beam transforms, for use in a pipeline of your own.

    job = pipeline.prepare(settings)
    with beam.Pipeline() as root:
        root | TokenizeShards(job) | WriteDataset(job)

The elements that pass between these transforms are not public: connect them only to each other.
"""

from transforms._assemble import AssembleRows
from transforms._dataset import WriteDataset
from transforms._manifest import WriteManifest
from transforms._pack import PackSequences
from transforms._select import SelectDocuments
from transforms._shuffle import ShuffleDocuments
from transforms._tokenize import TokenizeShards, TokenizeTexts
from transforms._write import WriteChunks

__all__ = [
    "AssembleRows",
    "PackSequences",
    "SelectDocuments",
    "ShuffleDocuments",
    "TokenizeShards",
    "TokenizeTexts",
    "WriteChunks",
    "WriteDataset",
    "WriteManifest",
]
