"""An installed copy works from another folder. Dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tsfast.data.synthetic import generated_frame

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
pytestmark = pytest.mark.slow


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def files(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def assert_complete(site):
    assert files(site / "tsfast") == files(ROOT / "tsfast")
    assert files(site / "tsfast_kernels") == files(ROOT / "kernels" / "tsfast_kernels")
    assert not (site / "kernels").exists()


@pytest.fixture
def clone(tmp_path):
    clone, leftovers = tmp_path / "clone", shutil.ignore_patterns("__pycache__")
    for name in ("tsfast", "kernels", "tests"):
        shutil.copytree(ROOT / name, clone / name, ignore=leftovers)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    return clone


def test_a_git_url_installs_every_file(clone, tmp_path):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        run("git", *command, cwd=clone)
    run(*PIP, "install", *OFFLINE, "--target", tmp_path / "site", f"git+{clone.as_uri()}")
    assert_complete(tmp_path / "site")


def test_the_wheel_of_the_sdist_trains_and_forecasts(clone, tmp_path):
    build = "import sys; from setuptools import build_meta; build_meta.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, tmp_path, cwd=clone)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "/tests/" in name]
    site = tmp_path / "site"
    run(*PIP, "wheel", *OFFLINE, "--no-cache-dir", "--wheel-dir", tmp_path, sdist)
    run(*PIP, "install", *OFFLINE, "--target", site, *tmp_path.glob("*.whl"))
    assert_complete(site)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    options = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import tsfast_kernels; print(tsfast_kernels.__file__)"
    assert str(site) in run(sys.executable, "-c", where, **options)
    generated_frame(600).to_csv(elsewhere / "data.csv", index=False)
    short = ["--model", "emaformer", "--lookback", 24, "--horizon", 6, "--max-steps", 2]
    run(site / "bin" / "tsfast", "train", "data.csv", "--out", "run", *short, **options)
    forecast = run(site / "bin" / "tsfast", "predict", "run", "data.csv", **options)
    assert len(forecast.splitlines()) == 1 + 6
