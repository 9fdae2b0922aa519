import os
import re
import shutil
import subprocess
import sys

from tests.generated import ROOT


def test_the_tutorial_reaches_a_training_step(tmp_path):
    shutil.copytree(ROOT / "examples/tutorial", tmp_path, dirs_exist_ok=True)
    variables = os.environ | {"PATH": f"{ROOT}/.venv/bin:{os.environ['PATH']}"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)

    run(sys.executable, "make_shards.py")
    assert "passed every check" in run("sh", "-e", "build.sh")
    assert (tmp_path / "out/data/train-000100.parquet").exists()
    answers = run("sh", "-e", "ask.sh")
    assert "first seen by checkpoint" in answers
    assert re.search(r"position \d+: \S+ id bisect.py", answers)
    # An untrained model's loss is about the logarithm of its 50,432 ids.
    assert re.fullmatch(r"loss 1[01]\.\d; .* row 8\n", run(sys.executable, "first_step.py"))
