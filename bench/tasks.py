"""Default classification and detection on public data, through the commands.

docs/training.md says which files the data folder holds, and where they are from.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from tsfast.training.team import default_device

from .machine import environment
from .rows import Row, results, store

_CLASSIFICATION = ("Coffee", "GunPoint")
# The anomalous windows, as labelled by Numenta.
_WINDOWS = {
    "nyc_taxi": [
        ("2014-10-30 15:30", "2014-11-03 22:30"),
        ("2014-11-25 12:00", "2014-11-29 19:00"),
        ("2014-12-23 11:30", "2014-12-27 18:30"),
        ("2014-12-29 21:30", "2015-01-03 04:30"),
        ("2015-01-24 20:30", "2015-01-29 03:30"),
    ],
    "ambient_temperature_system_failure": [
        ("2013-12-15 07:00", "2013-12-30 09:00"),
        ("2014-03-29 15:00", "2014-04-20 22:00"),
    ],
    "rds_cpu_utilization_cc0c53": [
        ("2014-02-24 22:50", "2014-02-25 15:35"),
        ("2014-02-26 16:30", "2014-02-27 09:10"),
    ],
}


def _tsfast(*words: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "tsfast", *map(str, words)], text=True)


def _classify(name: str, data: Path, runs: Path) -> Row:
    train, test = data / f"{name}_TRAIN.txt", data / f"{name}_TEST.txt"
    _tsfast("pretrain", train, "--label", 0, "--out", runs / "encoder", "--resume")
    _tsfast(
        "finetune",
        runs / "encoder",
        train,
        "--task",
        "classify",
        "--out",
        runs / "classes",
        "--resume",
    )
    metrics = json.loads(_tsfast("evaluate", runs / "classes", test, "--json"))
    neighbour = metrics["baselines"]["nearest_neighbour"]["accuracy"]
    return {"task": "classification", **metrics["test"], "nearest_neighbour": neighbour}


def _judge(flags: pd.Series, windows: list[tuple[str, str]]) -> Row:
    inside = [int(flags.loc[start:end].sum()) for start, end in windows]
    return {"found": sum(map(bool, inside)), "inside": sum(inside), "flags": int(flags.sum())}


def _detect(name: str, data: Path, runs: Path) -> Row:
    path, windows = data / f"{name}.csv", _WINDOWS[name]
    _tsfast("pretrain", path, "--out", runs, "--resume")
    found = pd.read_csv(io.StringIO(_tsfast("detect", runs, path)), index_col=0)
    found.index = pd.to_datetime(found.index)
    values = pd.read_csv(path, index_col=0, parse_dates=True)["value"]
    training = values[: found.index[len(found) * 7 // 10]]
    flags = {"tsfast": found["anomaly"]}
    for rule, rows in (("training rows", training), ("all rows", values)):
        flags[rule] = (values - rows.mean()).abs() > 3 * rows.std()
    judged = {rule: _judge(own, windows) for rule, own in flags.items()}
    return {"task": "detection", "windows": len(windows), "rules": judged}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench tasks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data files")
    parser.add_argument("--rows", type=Path, default=results("tasks"))
    parser.add_argument("--only", default="", help="rows whose names start so")
    parser.add_argument("--runs", type=Path, help="a folder that keeps the runs")
    args = parser.parse_args(argv)
    for name in (*_CLASSIFICATION, *_WINDOWS):
        if name.startswith(args.only):
            measure = _detect if name in _WINDOWS else _classify
            with tempfile.TemporaryDirectory() as temporary:
                row = measure(name, args.data, (args.runs or Path(temporary)) / name)
            print(name, row, flush=True)
            machine = environment(default_device().type)
            machine.pop("allocator", None)  # it changes no result
            store(args.rows, {"name": name} | row | machine)
