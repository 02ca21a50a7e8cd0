"""`tsfast demo`: the three models on a generated series."""

import statistics
import sys
from pathlib import Path

import torch

from .. import reference
from ..data.reading import read_table
from ..data.series import Schema
from ..data.synthetic import generated_frame
from ..diagnostics.cases import training_step
from ..diagnostics.timing import race
from ..forecasting import task
from ..training.folders import DESCRIPTION, read_description
from ..training.runs import Run
from ..training.settings import Options, Output
from ..training.team import default_device
from .report import print_table

_LOOKBACK, _HORIZON = 96, 24
_OPTIONS = {
    "emaformer": {"max_steps": 150, "batch_size": 16},
    "freeformer": {"max_steps": 120},
    "tsformer": {"max_steps": 120},
}


def _speed_up(run: Run) -> float:
    kind, size = type(run.model), (run.settings.batch_size, _LOOKBACK, run.model.channels)
    x = torch.randn(size, device=default_device())
    kinds = {"ours": kind, "twin": getattr(reference, kind.__name__)}
    times = race({name: training_step(own(**run.arguments), x) for name, own in kinds.items()}, 1.0)
    return statistics.median(times["twin"]) / statistics.median(times["ours"])


def run_demo(out: Path) -> None:
    frame, rows = generated_frame(), []
    fingerprint = read_table(frame, Schema()).fingerprint()
    for name, options in _OPTIONS.items():
        print(f"training {name}; a kernel's first call compiles it", file=sys.stderr)
        folder = out / name
        again = (folder / DESCRIPTION).exists() and read_description(folder)["facts"][
            "fingerprint"
        ] == fingerprint
        run = task.fit(
            frame, name, _LOOKBACK, _HORIZON, Options.of(**options), Output(folder, overwrite=again)
        )
        metrics = run.metrics or {}
        rows.append(
            [
                name,
                *(metrics["test"][key] for key in ("mse", "mae", "corr")),
                f"{_speed_up(run):.1f}x",
            ]
        )
    for name, scores in metrics["baselines"].items():
        rows.append(
            [name.replace("_", " "), *(scores[key] for key in ("mse", "mae", "corr")), None]
        )
    print_table(["test", "mse", "mae", "corr", "step against plain PyTorch"], rows)
    print(f"runs and plots are in {out}; start with {out / 'emaformer' / 'forecast.png'}")
