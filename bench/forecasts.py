"""Default forecasts of public series, beside the seasonal repeat and zero-shot Chronos-2.

Only the horizon is given. One fit, to the rows before the first origin, serves all four origins.
docs/accuracy.md says which files the data folder holds.
"""

import argparse
import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import tsfast
from tsfast.training.team import default_device

from .machine import environment
from .public_series import CASES, Case, monthly_competition
from .rows import Row, read, results, store

_BAND = [0.1, 0.9]
_M3, _M3_SERIES, _M3_HORIZON = "M3", 200, 18


@functools.cache
def _pipeline() -> Any:
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained("amazon/chronos-2")


def chronos(histories: Sequence[np.ndarray], horizon: int) -> np.ndarray:
    """`[histories, horizon, 3]`: the band's lower edge, the median and the upper edge."""
    contexts = [torch.tensor(history, dtype=torch.float32) for history in histories]
    levels = [_BAND[0], 0.5, _BAND[1]]
    found, _ = _pipeline().predict_quantiles(
        contexts, prediction_length=horizon, quantile_levels=levels
    )
    return np.stack([one[0].numpy() for one in found])


def _repeat(histories: Sequence[np.ndarray], season: int, horizon: int) -> np.ndarray:
    last = [pd.Series(history).ffill().to_numpy()[-season:] for history in histories]
    return np.stack(last)[:, np.arange(horizon) % season]


def _scores(forecast: np.ndarray, truth: np.ndarray, units: np.ndarray | float = 1.0) -> Row:
    low, point, high = np.moveaxis(forecast, -1, 0)
    inside = ((low <= truth) & (truth <= high))[~np.isnan(truth)]
    return {
        "error": float(np.nanmean(np.abs(point - truth) / units)),
        "inside": float(inside.mean()),
    }


def _fit(frame: pd.DataFrame, **options: Any) -> tuple[tsfast.Forecaster, Row]:
    began = time.process_time()
    forecaster = tsfast.Forecaster(progress=False, **options).fit(frame)
    facts = {"core_seconds": time.process_time() - began, "lookback": forecaster.lookback}
    return forecaster, facts | {"weights": (forecaster.metrics or {})["final_weights"]}


def _ours(forecaster: tsfast.Forecaster, frame: pd.DataFrame) -> np.ndarray:
    return forecaster.predict(frame, quantiles=_BAND)[["y_q0.1", "y", "y_q0.9"]].to_numpy()


def _series(case: Case, folder: Path, peer: Row | None) -> Row:
    series = case.read(folder)
    frame, values = series.rename_axis("date").reset_index(), series.to_numpy()
    origins = case.origins(len(frame))
    histories = [values[:origin] for origin in origins]
    truth = np.stack([values[origin : origin + case.horizon] for origin in origins])
    forecaster, facts = _fit(frame[: origins[0]], horizon=case.horizon)
    # If blanks end a history, its forecast starts among them.
    blanks = [int(np.isnan(history[::-1]).argmin()) for history in histories]
    ours = [
        forecaster.predict(frame[:origin], case.horizon + extra, _BAND)[extra:]
        for origin, extra in zip(origins, blanks, strict=True)
    ]
    return {
        "step": case.step,
        "rows": len(frame),
        "horizon": case.horizon,
        "held_out": case.held_out,
        "repeat": float(np.nanmean(np.abs(_repeat(histories, case.season, case.horizon) - truth))),
        "auto": _scores(np.stack([own[["y_q0.1", "y", "y_q0.9"]] for own in ours]), truth),
        "chronos": peer or _scores(chronos(histories, case.horizon), truth),
    } | facts


def _competition(folder: Path, peer: Row | None) -> Row:
    """The errors are MASE."""
    histories, tails = zip(*monthly_competition(folder / "m3_data.json", _M3_SERIES), strict=True)
    truth = np.stack(tails)
    units = np.array([np.abs(own[12:] - own[:-12]).mean() for own in histories])[:, None]
    frame = pd.concat(
        pd.DataFrame(
            {"id": f"{n:03}", "date": pd.date_range("1980", periods=len(y), freq="MS"), "y": y}
        )
        for n, y in enumerate(histories)
    )
    forecaster, facts = _fit(frame, id="id", horizon=_M3_HORIZON)
    return {
        "repeat": float((np.abs(_repeat(histories, 12, _M3_HORIZON) - truth) / units).mean()),
        "auto": _scores(_ours(forecaster, frame).reshape(*truth.shape, 3), truth, units),
        "chronos": peer or _scores(chronos(histories, _M3_HORIZON), truth, units),
    } | facts


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench forecasts", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data files")
    parser.add_argument("--rows", type=Path, default=Path("runs/bench/forecasts.jsonl"))
    parser.add_argument("--only", nargs="+", default=[""], help="series whose names start so")
    parser.add_argument(
        "--chronos", action="store_true", help="run it, though its scores are stored"
    )
    args = parser.parse_args(argv)
    peers = (
        {} if args.chronos else {row["name"]: row["chronos"] for row in read(results("forecasts"))}
    )
    measures = {case.name: functools.partial(_series, case) for case in CASES}
    for name, measure in (measures | {_M3: functools.partial(_competition)}).items():
        if name.startswith(tuple(args.only)):
            row: Row = {"name": name} | measure(args.data, peers.get(name))
            ours, theirs = (row[side]["error"] / row["repeat"] for side in ("auto", "chronos"))
            print(f"{name}: {ours:.3f} of the repeat's error; Chronos-2 {theirs:.3f}", flush=True)
            store(args.rows, row | environment(default_device().type))
