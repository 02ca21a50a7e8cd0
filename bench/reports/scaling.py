"""The tables and the plot of docs/scale.md."""

from pathlib import Path

from matplotlib.figure import Figure

from ..rows import Row
from . import duration, markdown, number


def _lengths(rows: list[Row]) -> str:
    def cell(row: Row | None) -> str:
        return (
            "out of memory"
            if row is None or "mib" not in row
            else f"{duration(row['seconds'])}, {row['mib'] / 1024:.2f} GiB"
        )

    twins = {(row["model"], row["steps"]): row for row in rows if row["side"] == "twin"}
    ours = (row for row in rows if row["side"] == "tsfast")
    cells = (
        [
            row["model"],
            f"{row['steps']:,}",
            cell(row),
            cell(twins.get((row["model"], row["steps"]))),
        ]
        for row in ours
    )
    return markdown(["Model", "Steps", "tsfast", "Plain twin"], cells)


def _ranks(rows: list[Row]) -> str:
    cells = (
        [row["ranks"], number(row["mib"]), f"{row['mib'] / rows[0]['mib']:.2f}"] for row in rows
    )
    return markdown(["Ranks", "Peak MiB on the fullest rank", "Share of one process's"], cells)


def tables(rows: list[Row]) -> dict[str, str]:
    return {
        "lengths": _lengths([row for row in rows if row["family"] == "length"]),
        "ranks": _ranks([row for row in rows if row["family"] == "ranks"]),
    }


def plots(rows: list[Row], folder: Path) -> None:
    figure = Figure((9, 6), dpi=100, layout="constrained")
    measured = [row for row in rows if row["family"] == "length" and "mib" in row]
    for model, column in zip(
        ("EMAformer", "TSFormer"), figure.subplots(2, 2, sharex="col").T, strict=True
    ):
        for axes, field, label in zip(
            column, ("seconds", "mib"), ("seconds a step", "peak MiB of the process"), strict=True
        ):
            for side in ("tsfast", "twin"):
                own = [row for row in measured if (row["model"], row["side"]) == (model, side)]
                axes.loglog(
                    [row["steps"] for row in own],
                    [row[field] for row in own],
                    marker="o",
                    label=side,
                )
            axes.set_ylabel(label)
            axes.grid(alpha=0.3, which="both")
        column[0].set_title(model)
        column[0].legend()
        column[1].set_xlabel("lookback")
    figure.savefig(folder / "lengths.png")
