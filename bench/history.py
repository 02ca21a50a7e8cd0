"""Whether a windowed EMAformer still uses its whole history: a generated task, and ETTh1."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import tsfast

from . import tables
from .machine import environment
from .rows import Row, results, store

_CUE = {"steps": 2048, "patch_len": 16, "window": 2, "updates": 300}
_CUE_MODEL = {"d_model": 32, "heads": 4, "layers": 2, "d_ff": 64, "dropout": 0.0, "calendar": False}
_ETT_MODEL = {
    "d_model": 48,
    "heads": 4,
    "layers": 3,
    "d_ff": 96,
    "patch_len": 16,
    "calendar": False,
}
_ETT_TRAINING = {"split": (8640, 2880, 2880), "batch_size": 16, "max_steps": 400}


def cued_series(count: int, steps: int) -> tuple[Tensor, Tensor]:
    """Noise with a pulse of 32 steps in its first half, up or down. The future is +1 or -1, alike.

    Each series is centred, so its mean and its variance say nothing of the future. A guess has an
    error of 1, and the faint shift that centring leaves in the noise is worth little more.
    """
    sign = torch.randint(2, (count, 1)) * 2.0 - 1
    places = torch.randint(steps // 2 - 32, (count, 1)) + torch.arange(32)
    x = torch.randn(count, steps).scatter_add(1, places, 3 * sign.expand(-1, 32))
    return (x - x.mean(1, keepdim=True))[..., None], sign[..., None]


def _cue(attention: str, seed: int) -> Row:
    torch.manual_seed(seed)
    steps, window = _CUE["steps"], None if attention == "full" else _CUE["window"]
    options = {**_CUE_MODEL, "patch_len": _CUE["patch_len"], "window": window}
    model = tsfast.models.EMAformer(steps, 1, 1, **options)
    if attention == "window in every layer":
        model.encoder.layers[-1].self_attn.set_window(window)  # type: ignore[operator, union-attr]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, _CUE["updates"])
    for _ in range(_CUE["updates"]):
        x, future = cued_series(32, steps)
        model.loss(model(x), future).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    x, future = cued_series(1024, steps)
    with torch.no_grad():
        return {"mse": model.eval().loss(model(x), future).item()}


def _etth1(path: Path, attention: str, seed: int) -> Row:
    options = {**_ETT_MODEL, **_ETT_TRAINING, "window": None if attention == "full" else 8}
    forecaster = tsfast.Forecaster("emaformer", 2048, 96, progress=False, seed=seed, **options)
    metrics = forecaster.fit(path).metrics
    assert metrics is not None
    return {"mse": metrics["test"]["mse"], "mae": metrics["test"]["mae"]}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench history", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of ETTh1.csv")
    parser.add_argument("--only", default="", help="rows whose names start so")
    args = parser.parse_args(argv)
    tasks: dict[str, tuple[Callable[[str, int], Row], tuple[str, ...], int]] = {
        "cue": (_cue, ("full", "window", "window in every layer"), 2),
        "ETTh1": (functools.partial(_etth1, args.data / "ETTh1.csv"), ("full", "window"), 1),
    }
    for task, (train, kinds, seeds) in tasks.items():
        for seed in range(seeds):
            for attention in kinds:
                name, start = f"{task}, {attention}, seed {seed}", time.monotonic()
                if name.startswith(args.only):
                    row = {"name": name, "task": task, "attention": attention}
                    row |= train(attention, seed)
                    print(row, f"{time.monotonic() - start:.0f} s", flush=True)
                    store(results("history"), row | environment("cpu"))
    tables.rewrite()
