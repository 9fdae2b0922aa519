"""The build as Beam transforms, for use in a pipeline of your own.

    job = pipeline.prepare(settings)
    with beam.Pipeline() as root:
        root | TokenizeShards(job) | WriteDataset(job)

The elements that pass between these transforms are not public: connect them only to each other.
"""

from transforms.assemble import AssembleRows
from transforms.dataset import WriteDataset
from transforms.manifest import WriteManifest
from transforms.pack import PackSequences
from transforms.select import SelectDocuments
from transforms.shuffle import ShuffleDocuments
from transforms.tokenize import TokenizeShards, TokenizeTexts
from transforms.write import WriteChunks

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
