"""The tables of default forecasts in docs/accuracy.md."""

import statistics

from ..rows import Row
from . import machines, markdown, number

_SIDES = ("auto", "chronos")


def _ratios(rows: list[Row], side: str) -> list[float]:
    return [row[side]["error"] / row["repeat"] for row in rows]


def _summary(name: str, rows: list[Row]) -> list[str]:
    errors = [f"{statistics.geometric_mean(_ratios(rows, side)):.3f}" for side in _SIDES]
    worst = [f"{max(_ratios(rows, side)):.2f}" for side in _SIDES]
    inside = [f"{statistics.mean(row[side]['inside'] for row in rows):.0%}" for side in _SIDES]
    return [f"{name} ({len(rows)})", *errors, *worst, *inside]


def _line(row: Row) -> list[object]:
    name = row["name"] + " †" * row["held_out"]
    errors = [f"{row[side]['error'] / row['repeat']:.2f}" for side in _SIDES]
    sizes = [row["step"], f"{row['rows']:,}", row["horizon"]]
    return [name, *sizes, *errors, f"{row['auto']['inside']:.0%}", number(row["core_seconds"])]


def tables(rows: list[Row]) -> dict[str, str]:
    series = [row for row in rows if "held_out" in row]
    (m3,) = (row for row in rows if row["name"] == "M3")
    groups = {
        "All": series,
        "Used in the design": [row for row in series if not row["held_out"]],
        "Held aside †": [row for row in series if row["held_out"]],
    }
    kinds = ("Error", "Worst series", "Inside the 80% band")
    headers = [f"{kind}: {side}" for kind in kinds for side in ("auto", "Chronos-2")]
    columns = [
        "Series",
        "Step",
        "Rows",
        "Horizon",
        "auto",
        "Chronos-2",
        "Inside",
        "Fit, core-seconds",
    ]
    competition = [
        *(
            [name, f"{m3[side]['error']:.3f}", f"{m3[side]['inside']:.0%}"]
            for name, side in zip(("auto", "Chronos-2"), _SIDES, strict=True)
        ),
        ["seasonal repeat", f"{m3['repeat']:.3f}", ""],
    ]
    return {
        "defaults": markdown(["Series", *headers], (_summary(*own) for own in groups.items())),
        "default-series": markdown(columns, map(_line, series)),
        "m3": markdown(["Model", "MASE", "Inside the 80% band"], competition),
        "forecasts-machines": machines(rows),
    }
