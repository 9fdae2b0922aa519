"""What the suites share: running a build, and recording figures against their targets."""

import operator
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.measure import measure
from preshuffle.dataset.manifest import read_manifest

PRESHUFFLE = Path(sys.executable).with_name("preshuffle")
TOKENIZER = "EleutherAI/pythia-70m"


class Bench:
    def __init__(self, home):
        self.home = home
        self.repeats = 1
        self.figures = {}
        self.missed = []

    def fresh(self, name):
        folder = self.home / "runs" / name
        shutil.rmtree(folder, ignore_errors=True)
        return folder

    def build(self, corpus, *flags, name="dataset"):
        """Returns a measured build, with its `manifest`."""
        output = self.fresh(name)
        command = [PRESHUFFLE, "build", "--input", corpus, "--output", output, *flags]
        run = measure(command, scratch=[output / ".preshuffle"])
        run.manifest = read_manifest(str(output))
        return run

    def medians(self, **contestants):
        """Runs the contestants in turn, so that a slow minute hits all; returns the median runs."""
        rounds = [{name: run() for name, run in contestants.items()} for _ in range(self.repeats)]
        seconds = {
            name: statistics.median_low(r[name].seconds for r in rounds) for name in contestants
        }
        return [next(r[n] for r in rounds if r[n].seconds == seconds[n]) for n in contestants]

    def record(self, name, value, *, at_most=None, at_least=None):
        self.figures[name] = value
        line = f"  {name:66}{value:>10,.{2 if value < 100 else 0}f}"
        for word, holds, target in [
            ("most", operator.le, at_most),
            ("least", operator.ge, at_least),
        ]:
            if target is not None:
                line += f"   target: at {word} {target}"
                if not holds(value, target):
                    self.missed.append(name)
                    line += "   MISSED"
        print(line, flush=True)
