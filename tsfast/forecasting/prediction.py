"""The steps after the data's last values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ..configs import Config, Count
from ..data.series import Series, Table, listed, time_text
from ..data.windows import Batch, Windows, calendars
from ..training.team import Team
from .examples import BAND, Example, shown_rows
from .inference import blend_batch, forecast_of, offsets_for, quantiles_of
from .intervals import check_quantiles
from .known import inputs_of
from .parts import note_on_short_series
from .run import ForecastRun

MAX_FORECAST_STEPS = 100_000
_NETWORK_BATCH = 1024  # series
_OLDER_ROWS = 2**16  # before the lookback: read for the last value before a gap, and for signs


class _Length(Config):
    steps: Count | None


class Forecast(NamedTuple):
    """In the data's units. The arrays are `[series, steps, C]`; `times` may end sooner."""

    table: Table  # the series that could be forecast
    times: list[pd.Index]
    values: np.ndarray
    repeat: np.ndarray  # the seasonal repeat
    quantiles: dict[float, np.ndarray]
    scales: np.ndarray  # [series, C]: the deviation of each
    gate: float | None  # EMAformer's mean

    def only(self, levels: Sequence[float]) -> "Forecast":
        return self._replace(quantiles={q: x for q, x in self.quantiles.items() if q in levels})

    def frame(self, digits: int | None = None) -> pd.DataFrame:
        """Indexed by time, or by series and time. `digits` count from a column's deviation."""
        lengths = np.array(list(map(len, self.times)))
        wanted = np.arange(self.values.shape[1]) < lengths[:, None]
        parts = {"": self.values} | {f"_q{level}": own for level, own in self.quantiles.items()}
        if digits is not None:
            decimals = np.clip(digits - 1 - np.floor(np.log10(self.scales[:, None])), 0, 22)
            rounded = {name: np.round(x * 10**decimals) / 10**decimals for name, x in parts.items()}
            parts = {
                name: np.where(decimals < 22, x, parts[name]) + 0.0 for name, x in rounded.items()
            }
        names = [column + suffix for column in self.table.columns for suffix in parts]
        if len(set(names)) < len(names):
            raise ValueError(
                f"the quantiles' names clash with the columns {listed(self.table.columns)}"
            )
        values = np.stack(list(parts.values()), -1)[wanted].reshape(-1, len(names))
        frame = pd.DataFrame(values, self.table.index(self.times), names)
        if self.gate is not None:
            frame.attrs["gate"] = self.gate
        return frame

    def examples(self, run: ForecastRun, most: int) -> list[Example]:
        """The band is that of the outermost quantiles."""
        examples, levels = [], list(self.quantiles)
        for n, (series, times) in enumerate(
            zip(self.table.series[:most], self.times, strict=False)
        ):
            steps, history = len(times), series[-shown_rows(run, len(times)) :]
            example = Example(
                "", history, times, self.values[n, :steps], self.repeat[n, :steps], None
            )
            if len(levels) > 1:
                band = np.stack(
                    [self.quantiles[level][n, :steps] for level in (levels[0], levels[-1])]
                )
                example = example._replace(band=band, levels=(levels[0], levels[-1]))
            examples.append(example)
        return examples


def _of(series: Series) -> str:
    return "" if series.id is None else f" for the series {series.key!r}"


def _obstacle(run: ForecastRun, series: Series, steps: int | None) -> tuple[str, str] | None:
    """Why a series cannot be forecast: for a note beside others, and for an error."""
    lookback, known = run.model.lookback, run.schema.known
    if not run.blended and len(series) < lookback:
        error = f"a forecast needs the last {lookback} rows; the data has {len(series)}"
        return f"with fewer than {lookback} rows", error + _of(series)
    if not known:
        return None
    future, rows = series.future, len(series.future) if series.future else 0
    if future is None or future.known is None or rows < (steps or 1):
        return "without rows for the future of the known columns", (
            f"the forecast needs the future of {listed(known)}: end the data with a row for each "
            f"step, with blank targets; it has {rows} such rows{_of(series)}"
        )
    for row, column in np.argwhere(np.isnan(future.known[:steps]))[:1]:
        when = time_text(future.times[int(row)])
        error = f"the known column {known[column]!r} is blank at {when}{_of(series)}"
        return "with blanks in the future of the known columns", error
    return None


def _possible(run: ForecastRun, table: Table, steps: int | None, team: Team) -> Table:
    """Without the series that cannot be forecast, which a note names; unless that is all."""
    obstacles = {one.key: _obstacle(run, one, steps) for one in table.series}
    reasons = {found[0]: found[1] for found in reversed(obstacles.values()) if found}
    if all(obstacles.values()):
        raise ValueError(next(iter(reasons.values())))
    for reason in reasons:
        flags = [(obstacles[one.key] or ("",))[0] != reason for one in table.series]
        table = table.keep(flags, reason)
        team.console.print(f"note: {table.notes[-1]}")
    return table


def _empty_columns(run: ForecastRun, table: Table, team: Team) -> np.ndarray:
    """`[series, C]`: where there is no value to go on."""
    empty = np.stack([np.isnan(one.values[-_OLDER_ROWS:]).all(0) for one in table.series])
    for column in np.flatnonzero(empty.any(0)):
        problem = f"the column {table.columns[column]!r} has no value"
        # A Transformer alone may read one column to forecast another.
        if empty.all() or (empty[:, column].all() and not run.blended):
            raise ValueError(problem)
        keys = listed(table.series[n].key for n in np.flatnonzero(empty[:, column]))
        where = f" in the series {keys}" if table.schema.id else ""
        team.console.print(f"note: {problem}{where}, and so no forecast")
    return empty


def _steps_of(run: ForecastRun, series: Series) -> int:
    """Known inputs set the steps; without them, blank rows at the end can only add some."""
    rows = len(series.future) if series.future else 0
    return rows if run.schema.known else max(rows, run.model.horizon)


def _future_inputs(series: Series, steps: int) -> np.ndarray:
    """Past the rows that the data has, there is no holiday."""
    inputs = np.zeros((steps, np.asarray(inputs_of(series[:1])).shape[1]))
    if series.future:
        given = np.asarray(inputs_of(series.future[:steps]))
        inputs[: len(given)] = given
    return inputs


def _roll_out(
    run: ForecastRun, batch: Batch, floor: Tensor, steps: int, calendar: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Past the horizon, the model is fed its own output. `calendar` is that of the steps ahead."""
    lookback, horizon = run.model.lookback, run.model.horizon
    forecast, gates = forecast_of(run.model, batch, floor)
    pieces = [forecast]
    for start in range(horizon, steps, horizon):
        assert batch.observed is not None
        seen = F.pad(batch.observed, (0, 0, 0, horizon), value=True)
        x = torch.cat([batch.x, pieces[-1]], 1)
        batch = batch._replace(x=x[:, -lookback:], observed=seen[:, -lookback:])
        if calendar is not None and batch.calendar is not None:
            both = torch.cat([batch.calendar, calendar[:, start - horizon : start]], 1)
            batch = batch._replace(calendar=both[:, -lookback:])
        pieces.append(forecast_of(run.model, batch, floor)[0])
    return torch.cat(pieces, 1)[:, :steps], gates


def _forecast_some(
    run: ForecastRun,
    series: Sequence[Series],
    axes: Sequence[pd.Index],
    offsets: Tensor | None,
    team: Team,
) -> tuple[np.ndarray, np.ndarray, Tensor | None]:
    """The seasonal repeat, the forecast and its quantiles, stacked; the scales; and the gates."""
    steps, reach = len(axes[0]), max(run.model.lookback, run.season) + _OLDER_ROWS
    panel = run.panel([one[-reach:] if len(one) > reach else one for one in series], team.device)
    ends = [(number, len(one), len(one) + 1) for number, one in enumerate(panel.series)]
    batch = Windows(panel, ends, run.model.lookback, 0, least=1)[torch.arange(len(ends))]
    floor, calendar = panel.floor(batch), None
    if batch.calendar is not None and steps > run.model.horizon:
        flags = [
            None if one.holiday is None else _future_inputs(one, steps)[:, -1] != 0
            for one in series
        ]
        calendar = calendars(axes, flags).unflatten(0, (-1, steps)).to(team.device)
    forecast, gates = _roll_out(run, batch, floor, steps, calendar)
    forecasts = forecast[None]
    if offsets is not None:
        quantiles = quantiles_of(run, batch, floor, forecast, offsets)
        forecasts = torch.cat([forecasts, quantiles.sort(0).values])  # rounding may swap close ones
    if not forecasts.isfinite().all():
        raise ValueError(
            "the forecast overflowed: the last rows are far outside the range of the training data"
        )
    values = panel.in_units(forecasts, batch.series)
    if effects := run.facts.effects:
        pairs = zip(series, panel.scalers, strict=True)
        values += np.stack([effects.on(one, own, _future_inputs(one, steps)) for one, own in pairs])
    if run.blended:
        values = np.where(floor.isfinite().cpu().numpy()[:, None], values.clip(min=0), values)
    repeat = panel.in_units(panel.seasonal_repeat(batch, run.season, steps), batch.series)
    return np.concatenate([repeat[None], values]), panel.scales, gates


@torch.no_grad()
def predict(
    run: ForecastRun, table: Table, team: Team, steps: int | None = None, quantiles: object = ()
) -> Forecast:
    steps, levels = _Length.of({"steps": steps}).steps, check_quantiles(quantiles)
    table = _possible(run, table, steps, team)
    empty = _empty_columns(run, table, team)
    if run.blended and (note := note_on_short_series(table, run.model.seasons.season)):
        team.console.print(f"note: {note}")
    lengths = [steps or _steps_of(run, one) for one in table.series]
    if (most := max(lengths)) > max(MAX_FORECAST_STEPS, run.model.horizon):
        raise ValueError(f"steps must be at most {MAX_FORECAST_STEPS}; got {most}")
    axes, offsets = table.futures(most), offsets_for(run, levels, most) if levels else None
    size = blend_batch(run.model) if run.blended else max(1, _NETWORK_BATCH // len(table.columns))
    results = [
        _forecast_some(run, table.series[n : n + size], axes[n : n + size], offsets, team)
        for n in range(0, len(axes), size)
    ]
    stacks, scales, gates = zip(*results, strict=True)
    repeat, values, *bands = np.where(empty[:, None], np.nan, np.concatenate(stacks, 1))
    gate = None if gates[0] is None else torch.cat(gates).mean().item()
    times = [
        axis if length == most else axis[:length]
        for axis, length in zip(axes, lengths, strict=True)
    ]
    bands_by_level = dict(zip(levels, bands, strict=True))
    return Forecast(table, times, values, repeat, bands_by_level, np.concatenate(scales), gate)


def band_for_plot(run: ForecastRun, quantiles: object) -> Sequence[float]:
    """The quantiles that were asked for, if they make a band; or else the usual one."""
    levels = check_quantiles(quantiles)
    return levels if len(levels) > 1 or run.facts.calibration is None else BAND
