"""Triton kernels are compiled for real GPUs, and the GPU run is rehearsed, in child processes.

`TSFAST_OLDEST_TRITON` names a folder that holds Triton 3.6; `.ci/run` sets it.
"""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
ROOT = Path(__file__).parents[1]
GPU_SOURCES = "".join(
    path.read_text() for path in (ROOT / "kernels/tsfast_kernels/gpu").rglob("*.py")
)
KERNELS = sorted(re.findall(r"def (\w+)\(args: Value, c: tl.constexpr\)", GPU_SOURCES))


def python(*args, interpret="0", triton="installed"):
    variables = os.environ | {"TRITON_INTERPRET": interpret}
    if triton == "3.6":
        variables["PYTHONPATH"] = os.environ.get("TSFAST_OLDEST_TRITON") or pytest.skip(
            "no Triton 3.6"
        )
    result = subprocess.run(
        [sys.executable, *map(str, args)], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


@pytest.mark.parametrize("triton", ["3.6", "installed"])
@pytest.mark.parametrize("gpu", ["sm_80", "sm_86", "sm_90", "gfx942"])
def test_every_kernel_compiles_and_fits(gpu, triton):
    checks = ", ".join(f"c.check_fits({gpu!r}, {kind!r})" for kind in ("bf16", "fp32"))
    code = f"import bench.compiler as c; print([c.triton.__version__, {checks}])"
    version, *compiled = ast.literal_eval(python("-c", code, triton=triton).splitlines()[-1])
    assert version.startswith("3.6") or triton == "installed"
    assert compiled == [KERNELS, KERNELS]
    assert len(KERNELS) > 15


def test_the_compilers_report_on_a_headline_shape():
    report = python(
        "-m",
        "bench",
        "compiler",
        "--gpu",
        "sm_90",
        "--only",
        "attention [224, 8, 96, 16]",
        triton="3.6",
    )
    assert "| tf32 | attention [224, 8, 96, 16], relative, dropout 0.1 | attention_dq |" in report


def test_200_lengths_need_few_compilations():
    code = """
import torch, triton
from bench import compiler
from tsfast.diagnostics import cases
variants = set()
def note(kernel, key, *_):
    variants.add((kernel.__name__, key))
triton.JITFunction._do_compile = note
with compiler.rehearse("sm_90"), compiler.tsfast.use_backend("triton"):
    for n in range(100, 300):
        on = cases.Where()
        compiler.both_passes(cases.attention_case(on, (2, 2, n, 16), "tables"))
        compiler.both_passes(cases.ema_case(on, (3, n)))
        compiler.both_passes(cases.patch_case(on, 3, 4 * n, 4, 4, 16))
names = [name for name, _ in variants]
print(max(map(names.count, names)))
"""
    assert 0 < int(python("-c", code)) <= 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, run it for real")
def test_the_gpu_run_and_the_sweep_are_rehearsed(tmp_path):
    assert "parity: 3 ok, 0 failed, 0 not reached" in python(
        "-m", "bench", "gpu", "--out", tmp_path
    )
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert {row["family"] for row in rows if row["interpreted"]} == {
        "attention",
        "ema",
        "patches",
        "model",
    }
    assert "split SDPA" not in (tmp_path / "tables.md").read_text()  # it cannot drop an enhancement
    python(
        "-m", "bench", "sweep", "--only", "patches", "--out", tmp_path / "tiles.json", interpret="1"
    )
    table = json.loads((tmp_path / "tiles.json").read_text())
    assert table["interpreter"]["patch_embed/ieee"]["chosen by"].startswith("timing")
    assert "sm_90" in table


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, run it for real")
def test_the_gpu_run_carries_on_past_a_failure(tmp_path, monkeypatch):
    from bench import gpu_run

    def flaky(command, **_):
        """Job 0 fails, and job 1 takes the process down."""
        number = int(command[6])
        if number != 1:
            gpu_run._log(tmp_path, command[5], number, ok=number > 0, error="wrong")
        return subprocess.CompletedProcess(command, int(number == 1))

    gpu_run.environment("cpu")
    monkeypatch.setattr(gpu_run.subprocess, "run", flaky)
    assert gpu_run.run(tmp_path, 100) == 3
    assert [row["ok"] for row in gpu_run._outcomes(tmp_path) if row["stage"] == "timing"] == [
        False,
        False,
        True,
        True,
        True,
    ]
