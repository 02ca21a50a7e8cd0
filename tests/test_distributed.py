"""Real processes, started by torchrun, over gloo on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tsfast
from tsfast.data.synthetic import generated_frame

from .test_commands import TINY, WINDOW, invoke

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
OPTIONS = [*WINDOW, *TINY, "--set", "dropout=0", "--batch-size", 7, "--epochs", 1]


def torchrun(processes, *args, fails=False):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *rendezvous,
        f"--nproc-per-node={processes}",
        "-m",
        *map(str, args),
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run(
        command,
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert bool(result.returncode) == fails, result.stderr[:6000]
    return result.stdout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    frame, path = generated_frame(400), tmp_path_factory.mktemp("data") / "data.csv"
    frame.loc[100:120, "load"] = np.nan
    frame.to_csv(path, index=False)
    return path


def assert_same_runs(data, *folders):
    """By forecasts: Adam turns the rounding in a zero gradient, as a key's bias has, into steps."""
    first, second = (json.loads((folder / "metrics.json").read_text()) for folder in folders)
    assert first["history"][0] == pytest.approx(second["history"][0], rel=1e-4)
    for key in ("mse", "mae", "corr", "windows"):
        assert first["test"][key] == pytest.approx(second["test"][key], rel=1e-4)
    np.testing.assert_allclose(
        *(tsfast.Forecaster.load(folder).predict(data) for folder in folders), rtol=1e-4
    )


@pytest.mark.parametrize("processes", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ops_models_ddp_and_fsdp(processes):
    assert torchrun(processes, "tests.distributed_checks").count("checked") == processes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "processes", "extra"),
    [
        ("freeformer", 2, ["--accumulate", 2]),
        ("tsformer", 2, ["--sequence-parallel", 2]),
        ("emaformer", 4, ["--sequence-parallel", 2, "--checkpointing"]),
    ],
)
def test_training_equals_one_process(data, tmp_path, model, processes, extra):
    command = ["train", data, "--model", model, *OPTIONS, "--out"]
    report = torchrun(processes, "tsfast", *command, tmp_path / "many", *extra)
    assert sum(line.split()[:1] == ["ridge"] for line in report.splitlines()) == 1
    assert not invoke(*command, tmp_path / "one")
    assert_same_runs(data, tmp_path / "many", tmp_path / "one")


@pytest.mark.slow
def test_pretraining_and_evaluation(data, tmp_path, capsys):
    torchrun(2, "tsfast", "pretrain", data, "--out", tmp_path, "--max-steps", 3, *TINY)
    together = json.loads(torchrun(2, "tsfast", "evaluate", tmp_path, data, "--json"))["test"]
    assert not invoke("evaluate", tmp_path, data, "--json")
    assert json.loads(capsys.readouterr().out)["test"] == pytest.approx(together, rel=1e-5)


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_one_process_resumes_it(data, tmp_path, capsys):
    command = ["train", data, "--model", "emaformer", *OPTIONS, "--out"]
    torchrun(2, "tests.distributed_checks", *command, tmp_path / "broken", fails=True)
    assert not invoke(*command, tmp_path / "broken", "--resume")
    assert "resuming after step 20" in capsys.readouterr().err
    assert not invoke(*command, tmp_path / "whole")
    assert_same_runs(data, tmp_path / "broken", tmp_path / "whole")
