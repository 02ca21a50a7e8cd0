"""An installed copy works from another folder. Dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def clone(tmp_path):
    clone, leftovers = tmp_path / "clone", shutil.ignore_patterns("__pycache__")
    for name in ("tsfast", "kernels"):
        shutil.copytree(ROOT / name, clone / name, ignore=leftovers)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    return clone


def files(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_and_run_the_demo(clone, tmp_path):
    pip, site, other = [sys.executable, "-m", "pip"], tmp_path / "site", tmp_path / "other"
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "all"],
    ):
        run("git", *command, cwd=clone)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    run(*pip, "install", *offline, "--target", other, f"git+{clone.as_uri()}")
    run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
    run(*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl"))
    for package, source in (("tsfast", ROOT), ("tsfast_kernels", ROOT / "kernels")):
        assert files(site / package) == files(other / package) == files(source / package)
    assert not (site / "kernels").exists()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    options = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(
        sys.executable, "-c", "import tsfast_kernels as k; print(k.__file__)", **options
    )
    table = run(site / "bin" / "tsfast", "demo", **options)
    assert all(word in table for word in ("emaformer", "freeformer", "tsformer", "ridge"))
    assert (elsewhere / "tsfast-demo" / "emaformer" / "forecast.png").exists()
