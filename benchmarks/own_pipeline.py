"""A build from the open transforms, with a function that changes nothing: CORPUS OUTPUT"""

import sys

import pipeline
import preshuffle
import transforms

job = pipeline.prepare(pipeline.Settings(input=sys.argv[1], output=sys.argv[2]))
with pipeline.make_pipeline(job) as root:
    documents = root | transforms.ReadShards(job) | transforms.SplitDocuments(job)
    documents |= transforms.FilterDocuments(job) | transforms.MapDocuments(lambda text, _: text)
    documents | transforms.TokenizeDocuments(job) | transforms.WriteDataset(job)
print(preshuffle.Dataset(sys.argv[2]).manifest.content_hash)
