"""The accuracy figures: each comes from one run of the commands that stand beside it.

Settings were chosen on validation data. The data folder holds ETTh1.csv, nyc_taxi.csv,
GunPoint_TRAIN.txt and GunPoint_TEST.txt; docs/accuracy.md says where they are from.
"""

import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from tsfast.training.team import default_device

from .measure import environment, store

_ETT = "ETTh1.csv --split 8640,2880,2880"
_FREEFORMERS = {
    "published": f"train {_ETT} --model freeformer --epochs 6",
    "small": f"train {_ETT} --model freeformer --epochs 8 --learning-rate 5e-4 "
    "--set schedule=cosine --set average=0.5 --set d_model=128 --set d_ff=256",
}
_PATCHED = f"train {_ETT} --epochs 4 --patch-len 8"
_BEST = f"{_PATCHED} --set calendar=false"
_SMALL = "--set dropout=0 --set d_model=48 --set d_ff=96 --set layers=2"
# The anomalies of nyc_taxi.csv, as labelled by Numenta.
_WINDOWS = [
    ("2014-10-30 15:30", "2014-11-03 22:30"),
    ("2014-11-25 12:00", "2014-11-29 19:00"),
    ("2014-12-23 11:30", "2014-12-27 18:30"),
    ("2014-12-29 21:30", "2015-01-03 04:30"),
    ("2015-01-24 20:30", "2015-01-29 03:30"),
]
# Family, name, the run's folder, and the command.
RUNS = [
    *(
        (
            "forecasting",
            f"FreEformer, {size}, horizon {h}",
            f"{size}{h}",
            f"{command} --horizon {h}",
        )
        for size, command in _FREEFORMERS.items()
        for h in (96, 192, 336, 720)
    ),
    ("forecasting", "EMAformer, a token a step", "ema", f"train {_ETT} --epochs 3"),
    ("forecasting", "EMAformer, patches", "patches", _BEST),
    ("ablation", "EMAformer, patches, with the calendar", "calendar", _PATCHED),
    ("ablation", "EMAformer, patches, no EMA", "raw", f"{_BEST} --set alpha=1"),
    (
        "ablation",
        "EMAformer, patches, no relative bias",
        "unbiased",
        f"{_BEST} --set relative_bias=false",
    ),
    (
        "forecasting",
        "TSFormer from scratch",
        "scratch",
        f"train {_ETT} --model tsformer --epochs 6",
    ),
    ("forecasting", "TSFormer, pretraining", "encoder", f"pretrain {_ETT} --epochs 4"),
    ("forecasting", "TSFormer fine-tuned, frozen", "frozen", f"finetune encoder {_ETT} --epochs 6"),
    (
        "forecasting",
        "TSFormer fine-tuned, unfrozen",
        "unfrozen",
        f"finetune encoder {_ETT} --epochs 6 --unfreeze",
    ),
    (
        "downstream",
        "GunPoint, pretraining",
        "shapes",
        f"pretrain GunPoint_TRAIN.txt --label 0 --epochs 200 --patience 200 "
        f"--set stride=3 {_SMALL}",
    ),
    (
        "downstream",
        "GunPoint, classification",
        "classes",
        "finetune shapes GunPoint_TRAIN.txt --task classify --unfreeze",
    ),
    (
        "downstream",
        "nyc_taxi, anomalies",
        "taxi",
        "pretrain nyc_taxi.csv --split 5136,336,336 --lookback 1008 --patch-len auto --epochs 30 "
        f"--patience 30 --learning-rate 3e-3 --set mask_ratio=0.25 {_SMALL}",
    ),
]


def _tsfast(command: str, folder: Path) -> str:
    words = [sys.executable, "-m", "tsfast", *shlex.split(command)]
    return subprocess.check_output(words, cwd=folder, text=True)


def _anomalies(folder: Path) -> str:
    found = pd.read_csv(
        io.StringIO(_tsfast("detect taxi nyc_taxi.csv", folder)), index_col=0, parse_dates=True
    )
    flags = found["anomaly"].loc["2014-10-30":]
    inside = [int(flags.loc[start:end].sum()) for start, end in _WINDOWS]
    found_windows = sum(map(bool, inside))
    return f"{found_windows} of 5 windows flagged; {sum(inside)} of {flags.sum()} flags inside them"


def _result(out: str, folder: Path, metrics: dict[str, dict]) -> str:
    if out == "taxi":
        return _anomalies(folder)
    if out == "classes":
        test = json.loads(_tsfast("evaluate classes GunPoint_TEST.txt --json", folder))["test"]
        return f"test accuracy {test['accuracy']:.1%}"
    if "fidelity" in (test := metrics["test"]):
        return f"fidelity {test['fidelity']:.2f}"
    others = ", ".join(
        f"{name.split('_')[-1]} {scores['mse']:.3f}"
        for name, scores in metrics["baselines"].items()
    )
    return f"MSE **{test['mse']:.3f}**, MAE {test['mae']:.3f} ({others})"


def run(data: Path, path: Path, only: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for file in data.iterdir():
            os.symlink(file.resolve(), folder / file.name)
        for family, name, out, command in RUNS:
            if name.startswith(only):
                _tsfast(command := f"{command} --out {out}", folder)
                metrics = json.loads((folder / out / "metrics.json").read_text())
                row = {
                    "name": name,
                    "family": family,
                    "command": f"tsfast {command}",
                    "result": _result(out, folder, metrics),
                }
                row |= {
                    "training_seconds": metrics["training_seconds"],
                    "test": metrics.get("test"),
                }
                row["validation_loss"] = min(entry["validation"] for entry in metrics["history"])
                print(name, row["result"], flush=True)
                store(path, row | environment(default_device().type))
