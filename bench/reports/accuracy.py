"""The ETTh1 tables of docs/accuracy.md."""

import statistics

from ..rows import Row
from . import machines, markdown


def _by_horizon(rows: list[Row]) -> str:
    runs: dict[str, dict[int, Row]] = {}
    for row in rows:
        name, horizon = row["name"].split(", horizon ")
        runs.setdefault(name, {})[int(horizon)] = row
    horizons = sorted(next(iter(runs.values())))

    def line(name: str, errors: list[float], options: str = "") -> list[str]:
        return [
            name,
            *(f"{own:.3f}" for own in errors),
            f"**{statistics.mean(errors):.3f}**",
            options,
        ]

    lines = []
    for name, own in runs.items():
        options = own[horizons[0]]["command"].split("2880 ")[1].split(" --horizon")[0]
        lines.append(line(name, [own[steps]["test"]["mse"] for steps in horizons], f"`{options}`"))
    short = runs["FreEformer, small"]
    for key, name in (("ridge", "ridge, lookback 96"), ("seasonal_repeat", "seasonal repeat")):
        lines.append(line(name, [short[steps]["baselines"][key] for steps in horizons]))
    return markdown(["Model", *map(str, horizons), "Mean", "Options"], lines)


def _runs(rows: list[Row]) -> str:
    def result(test: Row) -> str:
        if "fidelity" in test:
            return f"fidelity {test['fidelity']:.2f}"
        return f"MSE **{test['mse']:.3f}**, MAE {test['mae']:.3f}"

    cells = ([row["name"], result(row["test"]), f"`{row['command']}`"] for row in rows)
    return markdown(["Run", "Result", "Command"], cells)


def tables(rows: list[Row]) -> dict[str, str]:
    def family(name: str) -> list[Row]:
        return [row for row in rows if row["family"] == name]

    return {
        "horizons": _by_horizon(family("horizons")),
        "forecasting": _runs(family("forecasting")),
        "ablation": _runs(family("ablation")),
        "accuracy-machines": machines(rows),
    }
