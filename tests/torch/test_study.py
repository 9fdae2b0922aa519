import argparse
import inspect
import runpy
import sys

import pipeline
from tests.corpus import write_shard
from tests.generated import ROOT


def test_only_the_inserted_canaries_are_memorised(settings_for, tmp_path, monkeypatch, capsys):
    sources = inspect.getsource(argparse) + inspect.getsource(inspect)
    write_shard(tmp_path / "in/a.jsonl", sources.split("\n\n"))
    pipeline.build(settings_for(batch_size=8, steps=160))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "out"), str(tmp_path / "twin")])
    runpy.run_path(str(ROOT / "examples/memorisation.py"))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    gain = {int(copies): float(base) - float(twin) for copies, base, twin in lines}
    assert gain[64] > 5 and gain[0] < 0.5, lines
