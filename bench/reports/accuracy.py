"""The tables of docs/accuracy.md."""

from ..rows import Row
from . import duration, markdown


def tables(rows: list[Row]) -> dict[str, str]:
    def table(family: str) -> str:
        cells = (
            [row["name"], row["result"], duration(row["training_seconds"]), f"`{row['command']}`"]
            for row in rows
            if row["family"] == family
        )
        return markdown(["Run", "Result", "Training", "Command"], cells)

    return {row["family"]: table(row["family"]) for row in rows}
