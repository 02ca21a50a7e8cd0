"""A run's folder: opening it, and replacing it so that no failure loses a run. See docs/runs.md."""

import contextlib
import functools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
import torch
from torch import Tensor

from .runs import FORMAT, Metrics, Run
from .settings import FREE_ON_RESUME, Output
from .storage import read_tensors, write_atomically, write_json, write_tensors

DESCRIPTION, METRICS, WEIGHTS = "run.json", "metrics.json", "model.safetensors"
UNFINISHED = "unfinished"  # the subfolder in which a run's successor is made
_SPARE_WEIGHTS = "model-2.safetensors"
_PLOTS = ("loss.png", "forecast.png", "gate.png", "reconstruction.png")
_LOCK = ".lock"

R = TypeVar("R", bound=Run)


def checkpoint_name(stage: int) -> str:
    """A task may train several times, and each of those stages has its checkpoint."""
    return "checkpoint.safetensors" if stage == 1 else f"checkpoint-{stage}.safetensors"


def checkpoints(folder: Path) -> list[Path]:
    """In the order of their stages."""
    later = sorted(folder.glob("checkpoint-[2-9].safetensors"))
    return [*folder.glob(checkpoint_name(1)), *later]


def _records(folder: Path) -> list[Path]:
    """The files that tell of a run's training."""
    named = [folder / name for name in (METRICS, *_PLOTS)]
    return checkpoints(folder) + [path for path in named if path.exists()]


def _files(folder: Path) -> list[Path]:
    named = [folder / name for name in (DESCRIPTION, WEIGHTS, _SPARE_WEIGHTS)]
    return [path for path in named if path.exists()] + _records(folder)


def _discard(folder: Path) -> None:
    for path in _files(folder):
        path.unlink()
    with contextlib.suppress(OSError):  # it is absent, or holds something that is not ours
        folder.rmdir()


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise ValueError(f"{folder} is not a run: it has no {DESCRIPTION}")
    try:
        description = json.loads(path.read_text("utf-8"))
        version = description["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or not a run of tsfast: {error!r}") from error
    if version not in range(1, FORMAT + 1):
        raise ValueError(
            f"{folder} has format {version}; this tsfast reads up to format {FORMAT}, so upgrade it"
        )
    if description.get("weights") not in (WEIGHTS, _SPARE_WEIGHTS):
        raise ValueError(f"{path} is damaged: it names no weights")
    return description


def _read_metrics(folder: Path) -> Metrics | None:
    try:
        return dict(json.loads((folder / METRICS).read_text("utf-8")))
    except (OSError, ValueError, TypeError):  # a model works without its scores
        return None


@contextlib.contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"the run in {folder} is damaged: {error}") from error


def load(folder: Path, device: torch.device, *kinds: type[R], to: str) -> R:
    """The run in `folder`, which must be of one of the kinds that the job named `to` takes."""
    description = read_description(folder)
    task, weights = description.get("task"), folder / description["weights"]
    if (kind := next((kind for kind in kinds if kind.task == task), None)) is None:
        tasks = " or ".join(kind.task for kind in kinds)
        raise ValueError(f"{to} takes a {tasks} run; this is a {task} run")
    if not weights.exists():
        raise ValueError(f"{folder} holds no trained model yet; train it on with --resume")
    tensors, _ = read_tensors(weights)
    with _blaming(folder):
        run = kind.from_description(description)
        run.build()
        run.model.load_state_dict(tensors)
    run.model.to(device).eval()
    run.metrics = _read_metrics(folder)
    return run


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder, and keeps other writers out. A killed holder leaves it free."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; a run needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"{folder} is being written by another training") from None
    with held:
        yield


def _check_free(folder: Path, hint: str) -> None:
    for path in _files(folder):
        raise ValueError(
            f"{folder} already holds {path.name}; choose another folder, or pass {hint}"
        )


def write(run: Run, folder: Path, weights: dict[str, Tensor] | None) -> None:
    """Into a folder that is empty, or this run's already."""
    folder.mkdir(exist_ok=True)
    if weights is not None:
        write_tensors(folder / WEIGHTS, weights)
    write_json(folder / DESCRIPTION, run.describe() | {"weights": WEIGHTS})
    if run.metrics is not None:
        write_json(folder / METRICS, run.metrics)


def _copy(path: Path, target: Path) -> None:
    write_atomically(target, functools.partial(shutil.copyfile, path))


def promote(folder: Path) -> None:
    """Puts the successor in the old run's place. At every moment one of the two is whole."""
    successor = folder / UNFINISHED
    description = read_description(successor)
    try:
        in_use = read_description(folder)["weights"]
    except ValueError:  # nothing that could be opened is at stake
        in_use = None
    # A description takes effect in one rename, and must never name another run's weights.
    names = [_SPARE_WEIGHTS, WEIGHTS] if in_use == WEIGHTS else [WEIGHTS]
    for name in names:
        _copy(successor / WEIGHTS, folder / name)
        write_json(folder / DESCRIPTION, description | {"weights": name})
        for path in _records(folder):
            path.unlink()
    for path in _records(successor):
        path.replace(folder / path.name)
    (folder / _SPARE_WEIGHTS).unlink(missing_ok=True)
    _discard(successor)


def _holds(folder: Path, run: Run) -> bool:
    try:
        return run.from_description(read_description(folder)).describe() == run.describe()
    except (ValueError, TypeError):
        return False


def save(run: Run, folder: Path, overwrite: bool) -> None:
    """A run that is saved over itself keeps its checkpoint and plots."""
    with locked(folder):
        if not overwrite:
            _check_free(folder, "overwrite=True")
        if not _files(folder) or _holds(folder, run):
            write(run, folder, run.model.state_dict())
            return
        _discard(folder / UNFINISHED)
        write(run, folder / UNFINISHED, run.model.state_dict())
        promote(folder)


def _fixed(description: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run must have in common with the stored one."""
    settings = description["settings"]
    return {
        "task": description["task"],
        "model": description["model"],
        **description["arguments"],
        **{name: settings[name] for name in settings if name not in FREE_ON_RESUME},
        "pretrained run": description["facts"].get("pretrained"),
    }


def _obstacle(run: Run, folder: Path) -> str | None:
    """Why the run cannot continue the one in `folder`."""
    stored = read_description(folder)
    with _blaming(folder):
        facts = run.from_description(stored).facts if stored["task"] == run.task else run.facts
        before = _fixed(stored)
    metrics = _read_metrics(folder)
    took_steps = metrics is None or metrics.get("history")  # else it is simply solved again
    if took_steps and not checkpoints(folder) and (folder / stored["weights"]).exists():
        return "it holds a model but no checkpoint"
    if facts.fingerprint != run.facts.fingerprint:
        return "it was trained on other data"
    for name, value in _fixed(run.describe()).items():
        if before.get(name, value) != value:
            return f"its {name} is {before[name]}, not {value}"
    return None


def prepare(run: Run, folder: Path, output: Output) -> Path:
    """Where the run is to train, with the checkpoints that it continues.

    That is `folder` itself, unless a failure there could cost a run.
    """
    successor = folder / UNFINISHED
    if not (output.resume and (folder / DESCRIPTION).exists()):
        if not output.overwrite:
            _check_free(folder, "--resume or --overwrite")
        _discard(successor)
        return successor if _files(folder) else folder
    if (successor / DESCRIPTION).exists() and not _obstacle(run, successor):
        return successor
    if obstacle := _obstacle(run, folder):
        raise ValueError(f"cannot resume {folder}: {obstacle}")
    if not (folder / METRICS).exists():
        return folder
    _discard(successor)
    successor.mkdir(exist_ok=True)
    for path in checkpoints(folder):
        _copy(path, successor / path.name)
    return successor
