import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tsfast.cli import app, main
from tsfast.cli.report import print_table
from tsfast.data.synthetic import generated_frame

from .test_runs import STORED

TINY = [
    word
    for option in ("d_model=16", "heads=2", "layers=1", "d_ff=32")
    for word in ("--set", option)
]
WINDOW = ["--lookback", 24, "--horizon", 6]
NAMES = {"load": "=SUM(A1)", "temperature": "<b>", "price": "[red]$x^$"}


def invoke(*args):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:  # noqa: PT012
        patch.setattr(sys, "argv", ["tsfast", *map(str, args)])
        patch.delenv("TSFAST_TRACEBACK", raising=False)
        main()
    return stop.value.code


@pytest.fixture
def run(capsys):
    def call(*args):
        assert not invoke(*args)
        return capsys.readouterr().out

    return call


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.csv"
    generated_frame(1000).rename(columns=NAMES).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def pretrained(data):
    out = data.with_name("pretrained")
    options = "--lookback 96 --patch-len 6 --epochs 3 --learning-rate 0.01 --set mask_ratio=0.5"
    assert not invoke("pretrain", data, "--out", out, *options.split(), *TINY)
    return out


def test_help_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tsfast", "-h"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pretrain" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize("model", ["emaformer", "freeformer", "tsformer"])
def test_train_evaluate_predict_export(run, data, tmp_path, model):
    import onnxruntime

    from tsfast.data.grid import calendar_of

    table = run(
        "train",
        data,
        "--model",
        model,
        "--out",
        tmp_path,
        "--split",
        "600,100,200",
        "--max-steps",
        5,
        *WINDOW,
        *TINY,
    )
    assert all(word in table for word in (model, "seasonal repeat", "ridge", "195"))
    assert {"loss.png", "forecast.png"} <= {path.name for path in tmp_path.iterdir()}
    assert (tmp_path / "gate.png").exists() == (model == "emaformer")
    stored, again = (
        json.loads((tmp_path / "metrics.json").read_text()),
        json.loads(run("evaluate", tmp_path, data, "--json")),
    )
    assert (again["test"], again["baselines"]) == (stored["test"], stored["baselines"])
    forecast = pd.read_csv(io.StringIO(run("predict", tmp_path, data)), index_col=0)
    assert list(forecast.columns) == ["'=SUM(A1)", "<b>", "[red]$x^$"]
    assert forecast.index[0] == "2024-02-11 16:00:00"
    run("export", tmp_path, "--out", tmp_path / "model.onnx")
    window = pd.read_csv(data, index_col=0, parse_dates=True)[-24:]
    inputs = {"x": window.to_numpy(np.float32)[None]}
    if model == "emaformer":
        inputs["calendar"] = calendar_of(window.index)[None].astype(np.int64)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(exported[0], forecast, rtol=1e-4)


def test_pretraining_reports_and_exports(run, pretrained, data, tmp_path):
    import onnxruntime

    metrics = json.loads((pretrained / "metrics.json").read_text())
    assert metrics["test"]["fidelity"] > 0.2
    assert (pretrained / "reconstruction.png").exists()
    assert json.loads(run("evaluate", pretrained, data, "--json"))["test"] == metrics["test"]
    run("export", pretrained, "--out", tmp_path / "encoder.onnx")
    (tokens,) = onnxruntime.InferenceSession(tmp_path / "encoder.onnx").run(
        None, {"x": np.ones((5, 96, 3), np.float32)}
    )
    assert tokens.shape == (5, 3, 16, 16)


def test_the_patch_length_can_follow_the_period(run, data, tmp_path):
    run(
        "pretrain",
        data,
        "--out",
        tmp_path,
        "--patch-len",
        "auto",
        "--max-steps",
        1,
        "--set",
        "stride=18",
        *TINY,
    )
    assert json.loads((tmp_path / "run.json").read_text())["arguments"]["patch_len"] == 24
    errors = pd.read_csv(io.StringIO(run("detect", tmp_path, data)))["error"]
    assert errors.notna().tolist() == [False] * 72 + [True] * 928
    errors = pd.read_csv(io.StringIO(run("detect", tmp_path, data, "--both-sides")))["error"]
    assert errors.notna().all()


@pytest.mark.parametrize("unfreeze", [False, True])
def test_finetuning_on_other_variables(run, pretrained, tmp_path, unfreeze):
    from safetensors.torch import load_file

    generated_frame(300, seed=1).iloc[:, :2].to_csv(path := tmp_path / "other.csv", index=False)
    run(
        "finetune",
        pretrained,
        path,
        "--out",
        tmp_path / "run",
        "--epochs",
        1,
        *WINDOW,
        *["--unfreeze"] * unfreeze,
    )
    before, after = (
        load_file(folder / "model.safetensors") for folder in (pretrained, tmp_path / "run")
    )
    key = "encoder.layers.0.linear1.weight"
    assert before[key].equal(after[key]) != unfreeze
    assert (before[key] - after[key]).abs().max() < 1e-3
    assert len(run("predict", tmp_path / "run", path).splitlines()) == 7


def test_output_is_utf8_in_any_locale(pretrained, data, tmp_path, monkeypatch):
    frame = pd.read_csv(data).rename(columns={"date": "année"})
    frame.to_csv(path := tmp_path / "accents.csv", index=False)
    run = ["--out", tmp_path / "run", "--max-steps", 1, *WINDOW]
    assert not invoke("finetune", pretrained, path, *run)
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert not invoke("predict", tmp_path / "run", path)
    assert sys.stdout.buffer.getvalue().startswith("année,".encode())
    assert "'année'".encode() in sys.stderr.buffer.getvalue()


@pytest.mark.parametrize("command", [one.callback.__name__ for one in app.registered_commands])
def test_every_command_has_help(run, command):
    text = run(command, "-h")
    assert f"tsfast {command}" in text
    assert ("--date-format" in text) == ("DATA" in text)


def test_numbers_print_with_about_four_digits(capsys):
    print_table(["x"], [[37315.123], [123.4567], [0.123456], [0.00012345678], [2.5e15]])
    assert capsys.readouterr().out.split()[2:] == [
        "37,315",
        "123.5",
        "0.1235",
        "0.0001235",
        "2.5e+15",
    ]


def test_bad_input_gets_one_line(pretrained, data, tmp_path):
    out = ["--out", tmp_path / "run"]
    for args, message in [
        (["train", tmp_path / "none.csv", *out], "No such file"),
        (["train", tmp_path, *out], "cannot read"),
        (["train", data, *out, "--lookback", 9000], "needs as many rows"),
        (["train", data, *out, "--lookback", 0], "lookback must be"),
        (["train", data, *out, "--split", "a,b"], "split must be three"),
        (["train", data, *out, "--target", "nope"], "the column 'nope' is missing"),
        (["train", data, *out, "--set", "depth=3"], "depth is not an option"),
        (["train", data, *out, "--set", "alpha=x"], "alpha must be"),
        (["train", data, *out, "--sequence-parallel", 2], "torchrun"),
        (["train", data, *out, "--set", "seed=1.5"], "seed must be"),
        (["train", data, *out, "--set", "learning_rate=none"], "learning_rate must be"),
        (["train", data, *out, "--set", "epochs"], "--set takes name=value"),
        (["train", data, *out, "--decimal", "x"], "decimal must be"),
        (["train", data, *out, "--device", "tpu"], "device must be cpu"),
        (["pretrain", data, *out, "--set", "layers=1000000"], "layers must be"),
        (["pretrain", data, *out, "--set", "d_model=16384", "--set", "layers=256"], "d_model (16"),
        (["pretrain", data, *out, "--set", "lookback=5"], "lookback is not an option of the model"),
        (["detect", pretrained, data, "--threshold", "nan"], "threshold must be"),
        (["evaluate", STORED / "classifier", STORED / "rows.csv", "--batch-size", 0], "batch_size"),
        (["train", data, "--out", pretrained], "already holds run.json"),
        (["train", data, "--out", data], "is a file"),
        (["predict", pretrained, data], "this is a pretrain run"),
        (["predict", tmp_path, data], "is not a run"),
        (["export", pretrained, "--out", data], "exists"),
    ]:
        line = invoke(*args)
        assert line.startswith("error: ")
        assert message in line
        assert "\n" not in line
    assert not (tmp_path / "run").exists()
