"""A backtest on standard output."""

import json
import sys

import numpy as np
import pandas as pd

from ..forecasting.backtest import Backtest
from ..training.storage import to_json
from .report import print_table

_MOST_ROWS = 24
_TITLES = {"mase": "MASE", "smape": "sMAPE", "mae": "MAE"}


def _side_by_side(table: pd.DataFrame, models: list[str]) -> pd.DataFrame:
    wide = table[["mase", "smape"]].unstack("model")
    columns = [(key, model) for key in ("mase", "smape") for model in models]
    names = [f"{_TITLES[key]} {model.replace('_', ' ')}" for key, model in columns]
    return pd.DataFrame(wide[columns]).set_axis(names, axis=1)


def _print(table: pd.DataFrame, caption: str | None = None) -> None:
    flat = table.reset_index()
    print_table(list(flat.columns), flat.itertuples(index=False), caption)


def print_backtest(found: Backtest, as_json: bool) -> None:
    if as_json:
        tables = {name: getattr(found, name) for name in ("overall", "by_series", "by_step")}
        texts = {name: own.reset_index().to_json(orient="records") for name, own in tables.items()}
        sys.stdout.write(to_json({name: json.loads(text) for name, text in texts.items()}))
        return
    models = list(found.overall.index)
    _print(found.overall.rename(columns=_TITLES, index=lambda name: name.replace("_", " ")))
    by_series, caption = _side_by_side(found.by_series, models), None
    if len(by_series) > _MOST_ROWS:
        caption = f"  the worst {_MOST_ROWS} of {len(by_series):,}; --json has all"
        by_series = by_series.nlargest(_MOST_ROWS, by_series.columns[0])
    _print(by_series, caption)
    by_step = _side_by_side(found.by_step, models)
    groups = np.array_split(by_step.index.to_numpy(), min(len(by_step), _MOST_ROWS))
    names = [f"{own[0]}" if len(own) == 1 else f"{own[0]}-{own[-1]}" for own in groups]
    means = [by_step.loc[own].mean() for own in groups]
    _print(pd.DataFrame(means, pd.Index(names, name="step")))
    if verdict := found.verdict():
        print(verdict)
