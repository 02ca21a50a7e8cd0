"""The compiled GPU kernels, in the simulator.

Triton's interpreter must be off for that, so the tests of `simulated/` run in child processes.
`TSFAST_OLDEST_TRITON` names a folder that holds Triton 3.6; `.ci/run` sets it.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[1]


def simulate(name, selection="", gpu="sm_90", oldest=False):
    variables = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    variables["TSFAST_SIMULATED_GPU"] = gpu
    if oldest:
        folder = os.environ.get("TSFAST_OLDEST_TRITON") or pytest.skip("no Triton 3.6")
        assert list(Path(folder).glob("triton-3.6*"))
        variables["PYTHONPATH"] = folder
    folder = ROOT / "tests" / "simulated"
    options = ["-q", "--tb=short", f"--confcutdir={folder}", "-k", selection]
    command = [sys.executable, "-m", "pytest", *options, folder / f"{name}.py"]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]


def test_the_simulator_and_the_launches():
    simulate("instruments")


@pytest.mark.slow
def test_the_launches_under_the_oldest_triton():
    simulate("instruments", oldest=True)


@pytest.mark.slow
def test_parity():
    simulate("parity")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "dtype"), [("sm_80", "fp32"), ("sm_86", "bf16")], ids=["sm_80", "sm_86"]
)
def test_parity_on_older_gpus(gpu, dtype):
    simulate("parity", f"usual and {dtype}", gpu, oldest=gpu == "sm_86")


@pytest.mark.slow
def test_the_kernels_compile_for_amd():
    simulate("parity", "usual and bf16", "gfx942")


@pytest.mark.slow
def test_training_steps():
    simulate("models")


@pytest.mark.slow
def test_counts():
    simulate("counts")


@pytest.mark.slow
def test_counts_under_the_oldest_triton():
    simulate("counts", "96 and bfloat16", oldest=True)
