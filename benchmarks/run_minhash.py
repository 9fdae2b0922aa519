"""datatrove's MinHash with its defaults. Prints the seconds that its signatures took.

Runs in an environment of its own. Usage: run_minhash.py CORPUS OUTPUT
"""

import os
import sys
import time

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

if __name__ == "__main__":
    corpus, output = sys.argv[1:]
    signatures, buckets, removed = (f"{output}/{name}" for name in ("signatures", "buckets", "ids"))
    shards, cores, seconds = len(os.listdir(corpus)), len(os.sched_getaffinity(0)), []
    kept = JsonlWriter(f"{output}/kept", compression=None)
    for steps, tasks in [
        ([JsonlReader(corpus), minhash.MinhashDedupSignature(signatures)], shards),
        ([minhash.MinhashDedupBuckets(signatures, buckets)], minhash.MinhashConfig.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removed)], 1),
        ([JsonlReader(corpus), minhash.MinhashDedupFilter(removed), kept], shards),
    ]:
        began, logs = time.perf_counter(), f"{output}/logs/{len(seconds)}"
        LocalPipelineExecutor(steps, tasks=tasks, workers=cores, logging_dir=logs).run()
        seconds.append(time.perf_counter() - began)
    print(seconds[0])
