"""The table of docs/scale.md on what a windowed EMAformer remembers."""

from ..rows import Row
from . import markdown

_KINDS = {"full": "Full attention", "window": "`window`", "window in every layer": "In every layer"}
_TASKS = {"cue": "A pulse 1,024 to 2,048 steps back", "ETTh1": "ETTh1, lookback 2,048, horizon 96"}


def tables(rows: list[Row]) -> dict[str, str]:
    def cell(task: str, kind: str) -> str:
        own = (row for row in rows if (row["task"], row["attention"]) == (task, kind))
        return ", ".join(f"{row['mse']:.4f}" for row in own)

    cells = ([title, *(cell(task, kind) for kind in _KINDS)] for task, title in _TASKS.items())
    return {"history": markdown(["Test MSE, for each seed", *_KINDS.values()], cells)}
