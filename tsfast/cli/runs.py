"""The commands that take a run of any task."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..data.options import Spelling
from .options import Data, Device, Overwrite, RunFolder, check_new

if TYPE_CHECKING:
    from ..training.runs import Run
    from ..training.team import Team


def _load(folder: Path, team: "Team", to: str) -> "Run":
    from ..forecasting.run import ForecastRun
    from ..tasks.classification import ClassifierRun
    from ..tasks.pretraining import PretrainedRun
    from ..training import folders

    return folders.load(folder, team.device, ForecastRun, PretrainedRun, ClassifierRun, to=to)


def evaluate(
    run: RunFolder,
    data: Data,
    spelling: Spelling,
    batch_size: Annotated[int | None, typer.Option(help="Windows at a time.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    device: Device = None,
) -> None:
    """Score a run on the test rows of its data, or on other data."""
    from ..training.storage import to_json
    from ..training.team import gather_team, leave_process_group
    from .report import print_metrics

    team = gather_team(True, device)
    stored = _load(run, team, "evaluate")
    metrics = stored.evaluate(data, spelling, team, batch_size)
    if not leave_process_group():
        return
    if json:
        sys.stdout.write(to_json(metrics))
    else:
        print_metrics(stored.name, metrics)


def export(
    run: RunFolder,
    out: Annotated[Path, typer.Option(help="The ONNX file.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a run's model, with its scaling inside, as ONNX."""
    from ..training.export import export_run
    from ..training.team import Team

    check_new(out, overwrite)
    inputs = export_run(_load(run, Team(device="cpu"), "export"), out)
    print(f"wrote {out}, with the inputs {', '.join(inputs)}", file=sys.stderr)
