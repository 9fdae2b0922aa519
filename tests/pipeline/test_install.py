"""The installed command works away from the checkout, among the user's own modules."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.corpus import file_bytes

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ["preshuffle", "pipeline", "transforms"]:
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["setup.py", "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(CHECKOUT / name, copy)
    return copy


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-m.",
        cwd=source,
    )
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_command(package, source, built, shards, small_flags, tmp_path):
    environment = tmp_path / "an environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # Borrows the dependencies. A .pth file does not load others, so the checkout stays out.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        site.getsitepackages()[0]
    )
    install = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(environment / "bin/python", *install, package(source), cwd=tmp_path)
    shutil.rmtree(source)
    for name in ["pipeline.py", "transforms.py"]:
        (tmp_path / name).write_text("raise SystemExit('this module belongs to the user')")
    command = environment / "bin/preshuffle"
    run(command, "build", "--input=in", "--output=out", *small_flags, "--workers=2", cwd=tmp_path)
    run(command, "verify", "out", cwd=tmp_path)
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data")
