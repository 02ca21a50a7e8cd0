"""The tables of other people's models."""

from ..rows import Row
from . import duration, machines, markdown, ratio, span


def _speed_up(row: Row) -> float:
    return row["original_seconds"] / row["converted_seconds"]


def _span(rows: list[Row]) -> str:
    return span(list(map(_speed_up, rows)))


def tables(rows: list[Row]) -> dict[str, str]:
    cases = (
        [
            row["source"],
            row["model"],
            row["shape"],
            "training" if row["trains"] else "inference",
            duration(row["original_seconds"]),
            ratio(_speed_up(row)),
        ]
        for row in rows
    )
    models: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        models.setdefault((row["source"], row["model"]), []).append(row)
    summary = (
        [*model, *(_span([row for row in own if row["trains"] == kind]) for kind in (True, False))]
        for model, own in models.items()
    )
    return {
        "upstream": markdown(["From", "Model", "Input", "Work", "Before", "Speed-up"], cases),
        "upstream-summary": markdown(["From", "Model", "Training", "Inference"], summary),
        "upstream-machines": machines(rows),
    }
