"""The tables of docs/training.md."""

from ..rows import Row
from . import machines, markdown


def _flags(judged: Row, windows: int) -> str:
    share = f" ({judged['inside'] / judged['flags']:.0%})" if judged["flags"] else ""
    return f"{judged['found']} of {windows}; {judged['inside']} of {judged['flags']}{share}"


def tables(rows: list[Row]) -> dict[str, str]:
    classification = (
        [row["name"], row["series"], f"{row['accuracy']:.1%}", f"{row['nearest_neighbour']:.1%}"]
        for row in rows
        if row["task"] == "classification"
    )
    detection = (
        [row["name"], *(_flags(judged, row["windows"]) for judged in row["rules"].values())]
        for row in rows
        if row["task"] == "detection"
    )
    return {
        "classification": markdown(
            ["Data", "Test series", "tsfast", "Nearest neighbour"], classification
        ),
        "detection": markdown(
            ["Series", "tsfast", "3 sigma of the training rows", "3 sigma of all rows"], detection
        ),
        "tasks-machines": machines(rows),
    }
