"""The tables and the plot of ops and models against their peers."""

from pathlib import Path

from matplotlib.figure import Figure

from ..rows import KERNELS_OFF, OURS, Row
from . import duration, machines, markdown, ratio

_TABLES = {
    "models": ("model",),
    "attention": ("attention",),
    "ema": ("ema",),
    "smoothing": ("moving_average", "holt"),
    "patches": ("patches", "patchify", "gated", "encoder"),
}


def _median(row: Row, contender: str) -> float:
    return row["contenders"][contender]["quartiles_ms"][1] / 1e3


def speed_up(row: Row, peer: str) -> float:
    return _median(row, peer) / _median(row, OURS)


def fastest(row: Row, kernels_off: bool) -> str | None:
    """Of the peers that are our own code with its kernels off, or of the others."""
    peers = [name for name in row["peers"] if (KERNELS_OFF in name) == kernels_off]
    return min(peers, key=lambda name: _median(row, name), default=None)


def _name(row: Row) -> str:
    name = row["name"].removeprefix("model ").removesuffix(" (drawn)").replace(" (drawn),", ",")
    return name if row["device"] == "cpu" else f"{name}, {row['dtype']}"


def _cells(row: Row) -> dict[str, str]:
    cells = {"Case": _name(row), "tsfast": duration(_median(row, OURS))}
    if plain := fastest(row, kernels_off=False):
        cells["Over plain code"] = f"{ratio(speed_up(row, plain))} ({plain})"
    if off := fastest(row, kernels_off=True):
        mode = "eager" if off == KERNELS_OFF else "compiled"
        cells["Over kernels off"] = f"{ratio(speed_up(row, off))} ({mode})"
    if "copy" in row["contenders"]:
        cells["Time in copies"] = f"{1 / speed_up(row, 'copy'):.1f}"
    return cells


def table(rows: list[Row]) -> str:
    """With the columns that any of the rows fills."""
    lines = list(map(_cells, rows))
    order = ("Case", "tsfast", "Over plain code", "Over kernels off", "Time in copies")
    headers = [header for header in order if any(header in line for line in lines)]
    return markdown(headers, ([line.get(header, "") for header in headers] for line in lines))


def _groups(rows: list[Row]) -> dict[str, list[Row]]:
    drawn = [row for row in rows if "(drawn)" in row["name"]]
    fixed = [row for row in rows if row not in drawn]
    groups = {
        name: [row for row in fixed if row["family"] in families]
        for name, families in _TABLES.items()
    }
    return groups | {"drawn": drawn}


def tables(rows: list[Row]) -> dict[str, str]:
    found = {name: table(own) for name, own in _groups(rows).items() if own}
    return {"machines": machines(rows), **found}


def plots(rows: list[Row], folder: Path) -> None:
    shown = _groups(rows)["models"]
    figure = Figure((9, 1.4 + 0.5 * len(shown)), dpi=100, layout="constrained")
    axes = figure.subplots()
    labels = {False: "over the plain twin", True: "over our model with its kernels off"}
    for kernels_off, label in labels.items():
        if not all(fastest(row, kernels_off) for row in shown):
            continue
        places = [number + 0.4 * kernels_off - 0.2 for number in range(len(shown))]
        speed_ups = [speed_up(row, str(fastest(row, kernels_off))) for row in shown]
        bars = axes.barh(places, speed_ups, height=0.4, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.set_yticks(range(len(shown)), list(map(_name, shown)))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel("speed-up of a training step; each peer is the faster of eager and compiled")
    axes.set_title("; ".join(sorted({row["hardware"] for row in shown})), fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(folder / "speed.png")
