"""What all plots share, and the plot of the losses."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..data.series import Series
from ..data.windows import Windows
from .runs import Metrics
from .storage import write_atomically

MOST_COLUMNS = 4
# Users' names are text, not TeX.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "date.converter": "concise",
    "axes.grid": True,
    "grid.alpha": 0.3,
    "lines.linewidth": 1.2,
}
styled = mpl.rc_context(_STYLE)  # decorates each function that draws


def panels(rows: int, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((6 + 3 * columns, 1.2 + 2.2 * rows), dpi=90, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


@styled
def save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        write_atomically(path, lambda partial: figure.savefig(partial, format="png"))


def window_rows(windows: Windows, number: int) -> Series:
    series, start = map(int, windows.locate(torch.tensor([number])))
    start -= windows.store.starts[series]
    return windows.store.series[series][start : start + windows.lookback + windows.horizon]


@styled
def losses(course: Metrics) -> Figure:
    figure, ((axes,),) = panels(1)
    history = pd.DataFrame(course["history"])
    for name in history.columns.intersection(["train", "validation"]):
        axes.plot(history["epoch"], history[name], marker=".", label=name)
    axes.axvline(course["best_epoch"], color="grey", linestyle=":", label="weights kept")
    axes.set(xlabel="epoch", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()
    return figure
