"""The installed command works away from the checkout, among the user's own modules."""

import shutil

import pytest

from tests.corpus import file_bytes
from tests.installing import copy_of_checkout, environment_with, run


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


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_command(origin, wheel, built, shards, small_flags, tmp_path):
    source = copy_of_checkout(tmp_path / "source")
    package = wheel if origin == "wheel" else git_url(source)
    command = environment_with(package, tmp_path / "an environment") / "preshuffle"
    shutil.rmtree(source)
    for name in ["pipeline.py", "transforms.py"]:
        (tmp_path / name).write_text("raise SystemExit('this module belongs to the user')")
    run(command, "build", "--input=in", "--output=out", *small_flags, "--workers=2", cwd=tmp_path)
    run(command, "verify", "out", cwd=tmp_path)
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data")
