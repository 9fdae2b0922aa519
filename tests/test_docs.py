import subprocess
import sys

import pytest

from tests.generated import GENERATED, ROOT


@pytest.mark.parametrize("name", GENERATED)
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text() == GENERATED[name](), "run `make docs`"


def test_the_demo_runs(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py", tmp_path], text=True
    )
    assert len(output.partition("The first row that a model would see:")[2]) > 256
