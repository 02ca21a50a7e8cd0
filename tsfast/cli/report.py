"""Tables on standard output."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from ..training.runs import Metrics, Run
from ..training.team import leave_process_group


def _cell(value: object) -> str:
    if isinstance(value, float):
        if 1000 <= abs(value) < 1e12:
            return f"{value:,.0f}"
        return f"{value:.4f}" if 0.01 <= abs(value) < 1 else f"{value:.4g}"
    return "" if value is None else str(value)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str | None = None
) -> None:
    table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left")
    for number, header in enumerate(headers):
        table.add_column(header, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 120
    console.print(table)


def print_metrics(name: str, metrics: Metrics) -> None:
    part = "test" if "test" in metrics else "validation"
    rows = {}
    for row, scores in {name: metrics[part], **metrics.get("baselines", {})}.items():
        in_units = {
            f"{key}, data's units": scores["original_units"][key]
            for key in ("mse", "mae")
            if "original_units" in scores
        }
        scaled = {key: value for key, value in scores.items() if key != "original_units"}
        rows[row] = scaled | in_units
    headers = list(rows[name])
    caption = metrics.get("scored") and f"  scored on {metrics['scored']}"
    print_table(
        [part, *headers],
        ([row.replace("_", " "), *map(scores.get, headers)] for row, scores in rows.items()),
        caption,
    )
    if "verdict" in metrics:
        print(metrics["verdict"])


def print_trained(run: Run, folder: Path | None) -> None:
    if leave_process_group():
        print_metrics(run.name, run.metrics or {})
        print(f"the run is in {folder}", file=sys.stderr)
