"""The commands. Each imports what it needs when it runs, so that --help answers at once."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .options import COLUMNS, SPELLING, TRAINING, Data, Label, RunFolder, patch_option, with_options

app = typer.Typer(
    help="Train time-series Transformers on custom kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Options = dict[str, Any]
Out = Annotated[Path, typer.Option(help="The folder for the run.")]
Lookback = Annotated[int, typer.Option(help="Steps that the model reads.")]
Horizon = Annotated[int, typer.Option(help="Steps that it forecasts.")]
PatchLen = Annotated[str | None, typer.Option(help='Steps per token; for tsformer also "auto".')]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")]


def _output(out: Path, options: Options) -> Any:
    from ..training.loop import Output

    return Output(out, options.pop("resume", False), options.pop("overwrite", False))


def _finish(run: Any, metrics: Options, out: Path) -> None:
    from .report import leave_process_group, print_metrics

    if leave_process_group():
        print_metrics(run.name, metrics)
        print(f"the run is in {out}", file=sys.stderr)


def _load(folder: Path) -> tuple[Any, Any]:
    from ..training.runs import Run
    from ..training.team import Team

    return Run.load(folder), Team(show_progress=True)


def _check_new(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists; choose another name, or pass --overwrite")
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")


@app.command()
def demo(out: Out = Path("tsfast-demo")) -> None:
    """Train the three models on a generated series, and time them against plain PyTorch."""
    from .demo import run_demo

    run_demo(out)


@app.command()
def check() -> None:
    """Check the parity and speed of every op on this machine."""
    from .check import run_check

    run_check()


@app.command()
@with_options(COLUMNS, SPELLING, TRAINING)
def train(
    options: Options,
    data: Data,
    out: Out,
    model: Annotated[Literal["emaformer", "freeformer", "tsformer"], typer.Option()] = "emaformer",
    lookback: Lookback = 96,
    horizon: Horizon = 96,
    patch_len: PatchLen = None,
) -> None:
    """Train a forecaster, and score it beside two baselines."""
    from ..training import forecasting

    output = _output(out, options)
    _finish(
        *forecasting.fit(data, model, lookback, horizon, options | patch_option(patch_len), output),
        out,
    )


@app.command()
@with_options(COLUMNS, SPELLING, TRAINING)
def pretrain(
    options: Options,
    data: Data,
    out: Out,
    lookback: Annotated[
        int | None, typer.Option(help="Steps per window; 336 if the data allows.")
    ] = None,
    patch_len: PatchLen = None,
    label: Label = None,
) -> None:
    """Pretrain TSFormer by restoring hidden patches, for finetune and detect."""
    from ..training import pretraining

    output = _output(out, options)
    _finish(*pretraining.fit(data, lookback, options | patch_option(patch_len), output, label), out)


@app.command()
@with_options(COLUMNS, SPELLING, TRAINING)
def finetune(
    options: Options,
    run: RunFolder,
    data: Data,
    out: Out,
    task: Annotated[Literal["forecast", "classify"], typer.Option()] = "forecast",
    lookback: Lookback = 96,
    horizon: Horizon = 96,
    label: Label = None,
    unfreeze: Annotated[
        bool, typer.Option("--unfreeze", help="Train the encoder too, at a tenth of the rate.")
    ] = False,
) -> None:
    """Train a forecast or classification head on a pretrained encoder."""
    from ..training import classification, forecasting

    if out.resolve() == run.resolve():
        raise ValueError("--out must differ from the pretrained run's folder")
    (pretrained, _), output = _load(run), _output(out, options)
    if task == "classify":
        _finish(*classification.fit(data, pretrained, unfreeze, label, options, output), out)
    else:
        _finish(
            *forecasting.fit(
                data, "tsformer", lookback, horizon, options, output, pretrained, unfreeze
            ),
            out,
        )


@app.command()
@with_options(SPELLING)
def evaluate(
    options: Options,
    run: RunFolder,
    data: Data,
    batch_size: Annotated[int | None, typer.Option(help="Windows at a time.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Score a run on the test rows of its data, or on other data."""
    from ..training import classification, forecasting, pretraining
    from ..training.storage import to_json
    from ..training.team import TrainingTeam
    from .report import leave_process_group, print_metrics, under_torchrun

    launched = TrainingTeam(1, show_progress=True) if under_torchrun() else None
    stored, team = _load(run)
    team = launched or team
    if stored.task == "forecast":
        metrics = forecasting.evaluate(stored, stored.read(data, **options), team, batch_size)
    elif stored.task == "classify":
        metrics = classification.evaluate(stored, data, options.get("decimal"), team)
    else:
        metrics = pretraining.evaluate(stored, stored.read(data, **options), team)
    if not leave_process_group():
        return
    if json:
        sys.stdout.write(to_json(metrics))
    else:
        print_metrics(stored.name, metrics)


@app.command()
@with_options(SPELLING)
def predict(
    options: Options,
    run: RunFolder,
    data: Data,
    steps: Annotated[int | None, typer.Option(help="By default, the trained horizon.")] = None,
) -> None:
    """Print the steps after the file's end, or each series' class, as CSV."""
    from ..data.files import write_csv
    from ..training import classification, forecasting

    stored, team = _load(run)
    stored.require("forecast", "classify", to="predict")
    if stored.task == "classify":
        frame = classification.predict(stored, data, options.get("decimal"), team)
    else:
        frame = forecasting.predict(stored, stored.read(data, **options), steps, team)
    if "gate" in frame.attrs:
        team.console.print(f"mean gate {frame.attrs['gate']:.3f}")
    write_csv(frame, sys.stdout)


@app.command()
@with_options(SPELLING)
def detect(
    options: Options,
    run: RunFolder,
    data: Data,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the series and its flags into this PNG file.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Print each step's error when hidden, and whether it is an anomaly, as CSV."""
    from ..data.files import write_csv
    from ..training import anomalies

    if plot is not None:
        _check_new(plot, overwrite)
    stored, team = _load(run)
    anomalies.require_threshold(stored)
    table, threshold = stored.read(data, **options), stored.facts["threshold"]
    found = anomalies.detect(stored, table, team)
    team.console.print(
        f"{found['anomaly'].sum()} of {len(found)} steps have an error above {threshold:.4g}"
    )
    if plot is not None:
        from ..training import plots

        plots.anomalies(table, found, threshold, plot)
    write_csv(found.round({"error": 6}), sys.stdout)


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, typer.Option(help="The ONNX file.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a run's model, with its scaling inside, as ONNX."""
    from ..training.export import export_run

    _check_new(out, overwrite)
    print(
        f"wrote {out}, with the inputs {', '.join(export_run(_load(run)[0], out))}", file=sys.stderr
    )
