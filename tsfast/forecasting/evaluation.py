"""Scoring a forecaster beside its baselines, on rows that it was not fitted to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from ..configs import Config, Count
from ..data.series import Series, Table
from ..data.windows import Batch, Range, Windows
from ..training.preparation import split_series
from ..training.runs import Metrics
from ..training.team import Team
from . import baselines
from .blend import as_columns
from .inference import blend_batch, finished, forecast_of
from .metrics import score
from .panel import Panel, past_of
from .parts import Parts, parts_of, split_for_blend, windows_in
from .run import ForecastRun


class Report(NamedTuple):
    metrics: Metrics
    errors: Tensor  # the model's, in each window


class _Batching(Config):
    batch_size: Count | None


def _forecasts(run: ForecastRun, panel: Panel, batch: Batch) -> dict[str, Tensor]:
    """The model's, and those of its members if it has several."""
    model, floor = run.model, panel.floor(batch)
    if run.blended and len(model.members) > 1:
        each = model.each(model.view(past_of(batch), floor))
        rows = {"model": model.mix(each)} | dict(zip(model.members, each, strict=True))
        found = {name: as_columns(own, model.channels) for name, own in rows.items()}
    else:
        found = {"model": forecast_of(model, batch, floor)[0]}
    return {name: finished(run, own, panel.effect(batch), floor) for name, own in found.items()}


def verdict(name: str, metrics: Metrics) -> str | None:
    """A sentence on each baseline that has a lower error than the model."""
    sentences = []
    for baseline, scores in metrics["baselines"].items():
        lower = [
            f"{key.upper()} {scores[key]:.3g} against {metrics['test'][key]:.3g}"
            for key in ("mse", "mae")
            if scores[key] < metrics["test"][key] * (1 - 1e-3) - 1e-6
        ]
        if lower:
            title = baseline.replace("_", " ")
            sentences.append(f"The {title} baseline beats {name} here: {', '.join(lower)}.")
    return " ".join(sentences) or None


def _repeat_name(run: ForecastRun, windows: Windows, notes: list[str]) -> str:
    """The seasonal repeat is never passed off as such where there is no season to repeat."""
    series, starts = windows.locate(windows.spread(10_000))
    early = starts + windows.lookback - windows.store.firsts[series] < run.season
    if early.any():
        notes.append(
            f"{early.float().mean():.0%} of the scored windows come before a whole season of "
            f"{run.season} steps; the repeat takes the last value for the steps that they lack"
        )
    return "partial_repeat" if early.all() else "seasonal_repeat"


def report(
    run: ForecastRun,
    panel: Panel,
    windows: Windows,
    team: Team,
    batch_size: int | None = None,
    ridge: Callable[[Batch], Tensor] | None = None,
) -> Report:
    def predict(batch: Batch) -> dict[str, Tensor]:
        found = _forecasts(run, panel, batch)
        found["repeat"] = panel.seasonal_repeat(batch, run.season, windows.horizon)
        return found | ({} if ridge is None else {"linear": ridge(batch) + panel.effect(batch)})

    if run.blended:
        batch_size = batch_size or blend_batch(run.model)
    scores, errors = score(predict, panel, windows, team, batch_size)
    notes: list[str] = []
    rivals = {_repeat_name(run, windows, notes): scores.pop("repeat")}
    if linear := scores.pop("linear", scores.get("ridge")):
        rivals["ridge"] = linear
    metrics = {"test": scores.pop("model"), "baselines": rivals, "season": run.season}
    if scores:
        metrics["members"] = scores
    if sentence := verdict(run.name, metrics):
        metrics["verdict"] = sentence
    for note in notes:
        team.console.print(f"note: {note}")
    return Report(metrics | {"notes": notes}, errors)


def report_test(
    run: ForecastRun, parts: Parts, team: Team, batch_size: int | None = None
) -> Report:
    ridge = None
    if not run.blended and max(run.model.lookback, run.model.horizon) <= baselines.MAX_RIDGE_STEPS:
        ridge = baselines.ridge(parts.train, parts.validation)
    return report(run, parts.panel, parts.test, team, batch_size, ridge)


def seen_rows(run: ForecastRun, series: Series) -> tuple[int, int]:
    """The first row and the end of those that the run was fitted to."""
    if (span := run.facts.seen.get(series.key)) is None:
        return 0, 0
    times: Any = series.times
    ends: list[Any]
    if isinstance(times, pd.DatetimeIndex):
        ends = [pd.Timestamp(end) for end in span]
        if (ends[0].tz is None) != (times.tz is None):
            times, ends = times.tz_localize(None), [end.tz_localize(None) for end in ends]
    else:
        # Fractional times may come out a hair apart when they are computed again.
        slack = (times[-1] - times[0]) / len(times) / 2
        ends = [float(span[0]) - slack, float(span[1]) + slack]
    return int((times < ends[0]).sum()), int((times <= ends[1]).sum())


def _unseen_ranges(run: ForecastRun, table: Table) -> list[Range]:
    ranges = []
    for number, series in enumerate(table.series):
        first, end = seen_rows(run, series)
        start = min(run.model.lookback, len(series) // 2)  # a blend would take emptier windows
        ranges += [(number, start, first), (number, max(start, end), len(series))]
    return ranges


@torch.no_grad()
def evaluate(run: ForecastRun, table: Table, team: Team, batch_size: int | None) -> Metrics:
    """On the run's own data, the test rows; on other data, all but the times that it saw."""
    batch_size = _Batching.of({"batch_size": batch_size}).batch_size
    lookback, horizon = run.model.lookback, run.model.horizon
    if table.fingerprint() == run.facts.fingerprint:
        if run.facts.held_out is not None:
            return run.facts.held_out | {
                "scored": "the test rows, before the model was fitted to them"
            }
        if run.blended:
            splits = split_for_blend(table, run.settings, horizon, team)
        else:
            splits = split_series(table, run.settings, lookback, horizon, team)
        metrics = report_test(run, parts_of(run, splits, team), team, batch_size).metrics
        return metrics | {"scored": "the test rows"}
    panel = run.panel(table.series, team.device)
    whole = [(n, min(lookback, len(one) // 2), len(one)) for n, one in enumerate(table.series)]
    everything = windows_in(run, panel, whole)
    if not len(everything):
        needed, rows = 2 if run.blended else lookback + horizon, max(map(len, table.series))
        raise ValueError(f"scoring needs at least {needed} rows; the data has {rows}")
    windows, scored = windows_in(run, panel, _unseen_ranges(run, table)), "all windows"
    if not len(windows):
        windows, scored = everything, "all windows, though training saw their dates"
    elif any(first < end for first, end in (seen_rows(run, one) for one in table.series)):
        kind = "dates" if table.step.dated else "steps"
        scored = f"the windows outside the {kind} that the model was fitted to"
    return report(run, panel, windows, team, batch_size).metrics | {"scored": scored}
