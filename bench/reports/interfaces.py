"""The tables of layers, `Forecaster`, commands and first calls."""

from ..rows import Row
from . import duration, markdown, ratio


def _table(rows: list[Row]) -> str:
    def speed_up(row: Row) -> str:
        if "beside" not in row:
            return ""
        return f"{ratio(row['beside_seconds'] / row['seconds'])} ({row['beside']})"

    if not any("beside" in row for row in rows):
        return markdown(["Case", "Time"], ([row["name"], duration(row["seconds"])] for row in rows))
    cells = ([row["name"], duration(row["seconds"]), speed_up(row)] for row in rows)
    return markdown(["Case", "tsfast", "Speed-up"], cells)


def tables(rows: list[Row]) -> dict[str, str]:
    families = {row["family"] for row in rows}
    return {name: _table([row for row in rows if row["family"] == name]) for name in families}
