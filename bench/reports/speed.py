"""The tables and the plot of ops and models against their peers."""

from ..rows import Row
from . import duration, machines, markdown, number

_FAMILIES = {
    "models": ("model",),
    "attention": ("attention",),
    "ema": ("ema",),
    "patches": ("patches", "patchify", "gated", "encoder"),
}


def _median(row: Row, contender: str) -> float:
    return row["contenders"][contender]["quartiles_ms"][1] / 1e3


def speed_up(row: Row) -> float:
    return _median(row, row["best_peer"]) / _median(row, "tsfast")


def table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        best = row["best_peer"]
        peer = (
            [f"{best}, {duration(_median(row, best))}", f"{number(speed_up(row))}x"]
            if best
            else ["", ""]
        )
        return [row["name"].removeprefix("model "), duration(_median(row, "tsfast")), *peer]

    return markdown(["Case", "tsfast", "Best peer", "Speed-up"], map(cells, rows))


def tables(rows: list[Row]) -> dict[str, str]:
    drawn = [row for row in rows if "(drawn)" in row["name"]]
    groups = {
        name: [row for row in rows if row["family"] in families and row not in drawn]
        for name, families in _FAMILIES.items()
    }
    found = {name: table(own) for name, own in (groups | {"drawn": drawn}).items() if own}
    return {"machines": machines(rows), **found}
