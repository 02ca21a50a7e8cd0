"""The docs' two plots, from stored rows."""

from pathlib import Path

from matplotlib.figure import Figure

from .tables import Row, speed_up


def speed(rows: list[Row], path: Path) -> None:
    """Every model, attention and patch row of the benchmark's fixed shapes that has a peer."""
    families = ("model", "attention", "patches", "gated")
    shown = [
        row
        for family in families
        for row in rows
        if row["family"] == family and row["best_peer"] and "(drawn)" not in row["name"]
    ]
    figure = Figure((9, 1.2 + 0.27 * len(shown)), dpi=100, layout="constrained")
    axes = figure.subplots()
    names = [
        row["name"].replace("model ", "step of ")
        + f", {row['dtype']} on a GPU" * (row["device"] == "cuda")
        for row in shown
    ]
    bars = axes.barh(
        names,
        list(map(speed_up, shown)),
        color=[f"C{families.index(row['family'])}" for row in shown],
    )
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.set_xlabel("speed-up over the fastest peer, forward and backward")
    axes.set_title("; ".join(sorted({row["hardware"] for row in shown})), fontsize=10)
    figure.savefig(path)


def lengths(rows: list[Row], path: Path) -> None:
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
    figure.savefig(path)
