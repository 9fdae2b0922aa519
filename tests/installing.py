"""Installs the project in new environments, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys

from tests.generated import ROOT


def run(*command, cwd="/"):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_checkout(place, *names):
    for name in ["preshuffle", "pipeline", "transforms", *names]:
        shutil.copytree(ROOT / name, place / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["setup.py", "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, place)
    return place


def environment_with(package, place):
    """Installs only the package, and returns the folder of its commands."""
    run(sys.executable, "-m", "venv", "--without-pip", place)
    # Borrows the dependencies. A .pth file does not load others, so the checkout stays out.
    (next(place.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    alone = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache"]
    run(sys.executable, "-m", "uv", "pip", "install", "--python", place, *alone, package)
    return place / "bin"
