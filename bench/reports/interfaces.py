"""The table of layers, commands and first calls."""

from ..rows import Row
from . import duration, markdown


def tables(rows: list[Row]) -> dict[str, str]:
    def cells(row: Row) -> list[str]:
        beside = ""
        if "beside" in row:
            ratio = row["beside_seconds"] / row["seconds"]
            beside = f"{row['beside']}: {duration(row['beside_seconds'])}, {ratio:.2f}x"
        return [row["name"], duration(row["seconds"]), beside]

    timed = (row for row in rows if "seconds" in row)
    return {"interfaces": markdown(["Interface", "tsfast", "Beside"], map(cells, timed))}
