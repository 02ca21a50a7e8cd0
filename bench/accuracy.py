"""Errors on ETTh1 under the papers' protocol, each from one run of the command beside it.

Settings were chosen on validation data. docs/accuracy.md says where ETTh1.csv is from.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tsfast.training.team import default_device

from .machine import environment
from .rows import Row, store

_ETT = "ETTh1.csv --split 8640,2880,2880"
_HORIZONS = (96, 192, 336, 720)
_SHORT = "--lookback 96 --horizon 96"
_SMALL = (
    "--model freeformer --lookback 96 --epochs 8 --learning-rate 5e-4 "
    "--set schedule=cosine --set average=0.5 --set d_model=128 --set d_ff=256"
)
_BY_HORIZON = {
    "auto": "--set refit=false",
    "FreEformer, published": "--model freeformer --lookback 96 --epochs 6",
    "FreEformer, small": _SMALL,
    "FreEformer, one layer": f"{_SMALL} --set layers=1 --set embed_size=4 --set dropout=0.05",
}
_EMAFORMER = f"train {_ETT} --model emaformer {_SHORT}"
_PATCHED = f"{_EMAFORMER} --epochs 4 --patch-len 8"
_BEST = f"{_PATCHED} --set calendar=false"
_FINETUNED = f"finetune encoder {_ETT} {_SHORT} --epochs 6"


class Run(NamedTuple):
    family: str
    name: str
    command: str
    out: str = "run"


RUNS = [
    *(
        Run("horizons", f"{name}, horizon {steps}", f"train {_ETT} {options} --horizon {steps}")
        for name, options in _BY_HORIZON.items()
        for steps in _HORIZONS
    ),
    Run("forecasting", "EMAformer, a token a step", f"{_EMAFORMER} --epochs 3"),
    Run("forecasting", "EMAformer, patches", _BEST),
    Run("ablation", "EMAformer, patches, with the calendar", _PATCHED),
    Run("ablation", "EMAformer, patches, no EMA", f"{_BEST} --set alpha=1"),
    Run("ablation", "EMAformer, patches, no relative bias", f"{_BEST} --set relative_bias=false"),
    Run(
        "forecasting", "TSFormer from scratch", f"train {_ETT} --model tsformer {_SHORT} --epochs 6"
    ),
    Run("forecasting", "TSFormer, pretraining", f"pretrain {_ETT} --epochs 4", "encoder"),
    Run("forecasting", "TSFormer fine-tuned, frozen", _FINETUNED),
    Run("forecasting", "TSFormer fine-tuned, unfrozen", f"{_FINETUNED} --unfreeze"),
]


def _measure(run: Run, folder: Path) -> Row:
    words = [*shlex.split(run.command), "--out", run.out, "--overwrite"]
    subprocess.run([sys.executable, "-m", "tsfast", *words], cwd=folder, check=True)
    metrics = json.loads((folder / run.out / "metrics.json").read_text())
    return {
        "name": run.name,
        "family": run.family,
        "command": f"tsfast {run.command} --out {run.out}",
        "test": metrics["test"],
        "baselines": {name: own["mse"] for name, own in metrics.get("baselines", {}).items()},
        "validation_loss": min(entry["validation"] for entry in metrics["history"]),
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds ETTh1.csv")
    parser.add_argument("--rows", type=Path, default=Path("runs/bench/accuracy.jsonl"))
    parser.add_argument("--only", default="", help="runs whose names start so")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "ETTh1.csv").symlink_to(args.data.resolve() / "ETTh1.csv")
        for run in RUNS:
            if run.name.startswith(args.only):
                row = _measure(run, Path(temporary))
                store(args.rows, row | environment(default_device().type))
