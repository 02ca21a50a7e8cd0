"""`tsfast demo`: a default forecast of generated sales, and the speed of the three Transformers."""

import statistics
import sys
from pathlib import Path

import torch

from .. import reference
from ..data.reading import read_table
from ..data.synthetic import generated_sales
from ..diagnostics.cases import training_step
from ..diagnostics.timing import race
from ..forecasting import Forecaster
from ..forecasting.run import NETWORKS
from ..training.folders import DESCRIPTION, read_description
from ..training.plots import save
from ..training.team import default_device
from .report import print_metrics, print_table

_BATCH, _LOOKBACK, _HORIZON, _CHANNELS = 16, 96, 24, 3  # of the timed steps


def _speed_up(kind: type[torch.nn.Module]) -> float:
    x = torch.randn(_BATCH, _LOOKBACK, _CHANNELS, device=default_device())
    kinds = {"ours": kind, "twin": getattr(reference, kind.__name__)}
    built = {name: own(_LOOKBACK, _HORIZON, _CHANNELS) for name, own in kinds.items()}
    times = race({name: training_step(model, x) for name, model in built.items()}, 1.0)
    return statistics.median(times["twin"]) / statistics.median(times["ours"])


def run_demo(out: Path) -> None:
    frame, forecaster = generated_sales(), Forecaster(id="shop", known="price")
    fingerprint = read_table(frame, forecaster.options.reading).fingerprint()
    stored = read_description(out) if (out / DESCRIPTION).exists() else {}
    print("training on generated sales; a kernel's first call compiles it", file=sys.stderr)
    forecaster.fit(
        frame, out=out, overwrite=stored.get("facts", {}).get("fingerprint") == fingerprint
    )
    print_metrics(forecaster.name, forecaster.metrics or {})
    forecaster.progress = False
    save(forecaster.plot(frame), out / "next-weeks.png")
    print("timing a training step of each Transformer", file=sys.stderr)
    speeds = [[name, f"{_speed_up(kind):.1f}x"] for name, kind in NETWORKS.items()]
    print_table(["model", "step against plain PyTorch"], speeds)
    print(f"the run and its plots are in {out}; start with {out / 'next-weeks.png'}")
