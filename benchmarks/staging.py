"""The suite that times a run of stages."""

import yaml

from benchmarks import corpora
from benchmarks.bench import PRESHUFFLE
from benchmarks.measure import measure
from benchmarks.recipes import MIX
from preshuffle import Dataset

STAGES = [
    {"name": "main", "steps": 130},
    {"name": "anneal", "steps": 30, "weight": {"dict-gcide": 0.05}},
    {"name": "long", "seq-length": 32768, "batch-size": 16, "packing": "best-fit"},
]


def stages(bench):
    """Three stages that together cover the corpus, beside one build."""
    mixed, config = corpora.mixed(bench.home), bench.home / "stages.yaml"
    config.write_text(yaml.safe_dump({"stages": STAGES}))
    command = [PRESHUFFLE, "build", "--config", config, "--input", mixed, *MIX[:2], "--output"]
    usual, staged = bench.medians(
        usual=lambda: bench.build(mixed, *MIX[:2]),
        staged=lambda: measure([*command, bench.fresh("staged")]),
    )
    manifests = [stage.manifest for stage in Dataset(bench.home / "runs/staged/long").stages]
    sources = [source for manifest in manifests for source in manifest.sources.values()]
    covered = sum(s.passes * s.tokens for s in sources) / usual.manifest.accounts.tokens.tokens_in
    bench.record("three stages / build: time", staged.seconds / usual.seconds, at_most=1.5)
    bench.record("three stages / build: memory", staged.memory / usual.memory, at_most=1.1)
    bench.record("three stages: % of the corpus covered", 100 * covered, at_least=99)
    bench.record("three stages: most seen before, %", 100 * max(s.seen_before for s in sources))
    miss = max(abs(source.achieved_share - source.asked_share) for source in sources)
    bench.record("three stages: largest miss of a share, points", 100 * miss, at_most=0.5)
