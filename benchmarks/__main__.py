"""Runs the benchmark: `python -m benchmarks [SUITE ...]`. Exits with 1 if a target is missed."""

import argparse
import json
import shutil
import time
import traceback
from pathlib import Path

from benchmarks import (
    builds,
    cliffs,
    clusters,
    containers,
    cores,
    duplicates,
    experiments,
    forms,
    growth,
    loading,
    merging,
    mixing,
    recipes,
    replaying,
    staging,
    tokenizing,
    tracing,
    vocabularies,
)
from benchmarks.bench import Bench
from benchmarks.chart import draw_chart

# How often each run that takes seconds is made. It is more often where a target is close.
ROUNDS = {
    builds.floor: 5,
    builds.reseed: 3,
    cliffs.little_memory: 3,
    cliffs.bucket_scratch: 3,
    duplicates.near: 3,
    builds.tenfold: 3,
    cores.many_cores: 1,
    builds.datatrove: 3,
    builds.startup: 3,
    builds.shapes: 1,
    builds.workers: 1,
    builds.own_pipeline: 1,
    recipes.recipes: 1,
    mixing.sources: 1,
    forms.chat: 1,
    forms.code: 1,
    staging.stages: 1,
    duplicates.near_quality: 1,
    duplicates.near_extremes: 1,
    tracing.tracing: 3,
    growth.growth: 1,
    experiments.experiments: 1,
    loading.loading: 1,
    loading.trainer: 1,
    loading.adapters: 1,
    tokenizing.tokenizing: 1,
    merging.merging: 3,
    replaying.replaying: 1,
    builds.extremes: 1,
    builds.tiny_documents: 1,
    containers.containers: 1,
    vocabularies.odd_characters: 1,
    vocabularies.sentencepiece_bpe: 1,
    clusters.ray: 1,
    clusters.flink: 1,
    builds.prose: 1,
    builds.engines: 1,
}
SUITES = {suite.__name__: suite for suite in ROUNDS}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"Default: {' '.join(SUITES)}")
parser.add_argument("--home", type=Path, default="build/bench", help="For corpora and results.")
parser.add_argument("--repeats", type=int, help="Rounds, in place of each suite's own number.")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no suite is named {unknown.pop()}")

bench = Bench(arguments.home.absolute())
for name in arguments.suites or SUITES:
    suite = SUITES[name]
    print(f"{time.strftime('%H:%M')} {name}: {suite.__doc__}", flush=True)
    bench.repeats = arguments.repeats or ROUNDS[suite]
    try:
        suite(bench)
    except (Exception, SystemExit):
        # One suite that cannot run here, for want of root or Java, need not cost the others.
        traceback.print_exc()
        bench.missed.append(f"all of {name}")
    shutil.rmtree(bench.home / "runs", ignore_errors=True)
    (bench.home / "figures.json").write_text(json.dumps(bench.figures, indent=2))
    if chart := draw_chart(bench.figures):
        (bench.home / "speed.svg").write_text(chart)
raise SystemExit(f"Missed: {'; '.join(bench.missed)}" if bench.missed else 0)
