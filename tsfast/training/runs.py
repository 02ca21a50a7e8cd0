"""A trained model with all that it needs to read new data, and its folder. See docs/runs.md."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import __version__, models
from ..data.files import Source
from ..data.grid import Step
from ..data.series import Schema, Series, Table, read_table
from ..data.splits import Scaler
from .settings import FREE_ON_RESUME, Settings
from .storage import read_tensors, to_json, write_json, write_tensors

FORMAT = 1
DESCRIPTION, CHECKPOINT, METRICS = "run.json", "checkpoint.safetensors", "metrics.json"
_WEIGHTS = ("model.safetensors", "model-2.safetensors")
PLOTS = ("loss.png", "forecast.png", "gate.png", "reconstruction.png")
_FILES = (DESCRIPTION, CHECKPOINT, METRICS, *_WEIGHTS, *PLOTS)

MODELS: dict[str, dict[str, Any]] = {
    "forecast": {
        "emaformer": models.EMAformer,
        "freeformer": models.FreEformer,
        "tsformer": models.TSFormerForecaster,
    },
    "pretrain": {"tsformer": models.TSFormer},
    "classify": {"tsformer": models.TSFormerClassifier},
}


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@dataclasses.dataclass
class Run:
    task: str
    name: str  # of the model
    arguments: dict[str, Any]  # of its constructor
    settings: Settings
    schema: Schema
    scalers: dict[str, Scaler]  # by series
    facts: dict[str, Any]  # about the data and what was learned from it
    model: Any = None

    def build(self) -> None:
        """Creates the model from the seed, and spells out its options, since defaults change."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings.seed)
            self.model = MODELS[self.task][self.name](**self.arguments)
        self.arguments |= dataclasses.asdict(self.model.config)

    def require(self, *tasks: str, to: str) -> None:
        if self.task not in tasks:
            raise ValueError(f"{to} takes a {' or '.join(tasks)} run; this is a {self.task} run")

    def read(self, source: Source, **spelling: Any) -> Table:
        """Data in the run's columns and step. `spelling` may set `date_format` and `decimal`."""
        return read_table(source, dataclasses.replace(self.schema, **spelling))

    def scaler_for(self, series: Series) -> Scaler:
        """A series that training never saw is scaled by its own values."""
        return self.scalers.get(series.key) or Scaler.of(series, self.schema.target or [])

    def describe(self) -> dict[str, Any]:
        description = {
            "format": FORMAT,
            "tsfast": __version__,
            "task": self.task,
            "model": self.name,
            "arguments": self.arguments,
            "settings": dataclasses.asdict(self.settings),
            "schema": dataclasses.asdict(self.schema),
            "scalers": {key: scaler._asdict() for key, scaler in self.scalers.items()},
            "facts": self.facts,
        }
        return json.loads(to_json(description))

    def save(self, folder: Path) -> None:
        """Replaces the run in `folder`, if any, in one step: the description names its weights."""
        folder.mkdir(parents=True, exist_ok=True)
        old = read_description(folder)["weights"] if (folder / DESCRIPTION).exists() else None
        name, other = _WEIGHTS[::-1] if old == _WEIGHTS[0] else _WEIGHTS
        write_tensors(folder / name, self.model.state_dict())
        write_json(folder / DESCRIPTION, self.describe() | {"weights": name})
        remove(folder, other, CHECKPOINT, METRICS, *PLOTS)

    def start(self, folder: Path) -> None:
        """Makes `folder` this run's, before it has weights."""
        folder.mkdir(parents=True, exist_ok=True)
        remove(folder, *_FILES)
        self.update(folder)

    def update(self, folder: Path, weights: dict[str, torch.Tensor] | None = None) -> None:
        if weights is not None:
            write_tensors(folder / _WEIGHTS[0], weights)
        write_json(folder / DESCRIPTION, self.describe() | {"weights": _WEIGHTS[0]})

    def check_continues(self, folder: Path) -> None:
        stored, own = read_description(folder), self.describe()
        if not (folder / CHECKPOINT).exists() and (folder / stored["weights"]).exists():
            raise ValueError(f"cannot resume {folder}: it holds a model but no checkpoint")
        if stored["facts"]["fingerprint"] != own["facts"]["fingerprint"]:
            raise ValueError(f"cannot resume {folder}: it was trained on other data")
        before, now = (
            {
                "task": d["task"],
                "model": d["model"],
                **d["arguments"],
                **d["settings"],
                "pretrained run": d["facts"].get("pretrained"),
            }
            for d in (stored, own)
        )
        for name, value in now.items():
            if name not in FREE_ON_RESUME and before.get(name, value) != value:
                raise ValueError(
                    f"cannot resume {folder}: its {name} is {before[name]}, not {value}"
                )

    @classmethod
    def load(cls, folder: Path) -> "Run":
        d = read_description(folder)
        if not (folder / d["weights"]).exists():
            raise ValueError(f"{folder} holds no trained model yet; train it on with --resume")
        try:
            step = d["schema"]["step"] and Step(**d["schema"]["step"])
            scalers = {
                key: Scaler(np.array(s["mean"]), np.array(s["scale"]))
                for key, s in d["scalers"].items()
            }
            settings, schema = Settings(**d["settings"]), Schema(**d["schema"] | {"step": step})
            run = cls(d["task"], d["model"], d["arguments"], settings, schema, scalers, d["facts"])
            run.build()
            run.model.load_state_dict(read_tensors(folder / d["weights"])[0])
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"the run in {folder} is damaged: {error!r}") from error
        run.model.to(default_device()).eval()
        return run


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise ValueError(f"{folder} is not a run: it has no {DESCRIPTION}")
    try:
        description = json.loads(path.read_text("utf-8"))
        version = description["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or not a run of tsfast: {error!r}") from error
    if version != FORMAT:
        raise ValueError(
            f"{folder} has format {version}; this tsfast reads format {FORMAT}, so upgrade it"
        )
    if description.get("weights") not in _WEIGHTS:
        raise ValueError(f"{path} is damaged: it names no weights")
    return description


def check_free(folder: Path, hint: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; a run needs a folder")
    for name in _FILES:
        if (folder / name).exists():
            raise ValueError(
                f"{folder} already holds {name}; choose another folder, or pass {hint}"
            )


def remove(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
