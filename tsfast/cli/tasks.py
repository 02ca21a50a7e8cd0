"""The commands that make and use a pretrained encoder."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from ..data.options import Spelling
from ..training.settings import Options, Output
from .options import Data, Device, Overwrite, RunFolder, check_new

Label = Annotated[
    str | None,
    typer.Option(
        help="For one series a row: the label column's name, or without a header its number."
    ),
]


def pretrain(
    data: Data,
    options: Options,
    output: Output,
    lookback: Annotated[
        int | None, typer.Option(help="Steps per window; 336 if the data allows.")
    ] = None,
    label: Label = None,
) -> None:
    """Pretrain TSFormer by restoring hidden patches, for finetune and detect."""
    from ..tasks import pretraining
    from .report import print_trained

    print_trained(pretraining.fit(data, lookback, label, options, output), output.folder)


def finetune(
    run: RunFolder,
    data: Data,
    options: Options,
    output: Output,
    task: Annotated[Literal["forecast", "classify"], typer.Option()] = "forecast",
    lookback: Annotated[int, typer.Option(help="Steps that a forecaster reads.")] = 96,
    horizon: Annotated[int, typer.Option(help="Steps that it forecasts.")] = 96,
    label: Label = None,
    unfreeze: Annotated[
        bool, typer.Option("--unfreeze", help="Train the encoder too, at a tenth of the rate.")
    ] = False,
) -> None:
    """Train a forecast or classification head on a pretrained encoder."""
    from ..forecasting import task as forecasting
    from ..tasks import classification
    from ..tasks.pretraining import PretrainedRun
    from ..training import folders
    from ..training.runs import Run
    from ..training.team import find_device
    from .report import print_trained

    if output.folder and output.folder.resolve() == run.resolve():
        raise ValueError("--out must differ from the pretrained run's folder")
    pretrained = folders.load(run, find_device("cpu"), PretrainedRun, to="finetune")
    trained: Run
    if task == "classify":
        trained = classification.fit(data, pretrained, unfreeze, label, options, output)
    else:
        sizes = {"lookback": lookback, "horizon": horizon}
        request = forecasting.Request.of({"model": "tsformer"} | sizes)
        trained = forecasting.fit(data, request, options, output, True, pretrained, unfreeze)
    print_trained(trained, output.folder)


def detect(
    run: RunFolder,
    data: Data,
    spelling: Spelling,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the series and its flags into this PNG file.")
    ] = None,
    overwrite: Overwrite = False,
    threshold: Annotated[
        float | None, typer.Option(help="Flag the errors above it; by default 1.6.")
    ] = None,
    both_sides: Annotated[
        bool,
        typer.Option("--both-sides", help="Restore each step from the steps before and after it."),
    ] = False,
    device: Device = None,
) -> None:
    """Print how unusual each step is, given its past, and whether it is an anomaly, as CSV."""
    from ..data.files import write_csv
    from ..tasks.pretraining import PretrainedRun
    from ..training import folders
    from ..training.team import Team

    if plot is not None:
        check_new(plot, overwrite)
    team = Team(True, device)
    stored = folders.load(run, team.device, PretrainedRun, to="detect")
    if stored.facts.threshold is None:
        raise ValueError("detect needs a finished pretraining on a series over time")
    table = stored.read(data, spelling, team)
    found = stored.detect(table, team, threshold, both_sides)
    flagged, scored = found["anomaly"].sum(), found["error"].count()
    team.console.print(
        f"{flagged:,} of {scored:,} scored steps have an error above {found.attrs['threshold']:.4g}"
    )
    if plot is not None:
        from ..tasks.plots import anomalies
        from ..training.plots import save

        save(anomalies(table, found), plot)
    write_csv(found.round({"error": 4}), sys.stdout)
