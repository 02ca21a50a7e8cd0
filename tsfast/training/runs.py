"""A model with all that it needs to read new data. Each task derives its own kind of run."""

import abc
import dataclasses
import json
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import psutil
import torch
from pydantic import (
    BaseModel,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)
from torch import Tensor, nn

from ..configs import explain
from ..data.files import Source
from ..data.options import Spelling
from ..data.reading import read_table
from ..data.series import Schema, Series, Table
from ..data.splits import Scaler
from ..version import __version__
from .settings import Arguments, Settings
from .storage import to_json
from .team import Team

FORMAT = 2
_BYTES_TO_TRAIN = 16  # a weight, its gradient and Adam's two moments, in fp32

Metrics = dict[str, Any]  # as in metrics.json
_NUMBERS = TypeAdapter(dict[str, list[FiniteFloat]])


def _scaler(stored: object) -> Scaler:
    parts = {name: np.array(part) for name, part in _NUMBERS.validate_python(stored).items()}
    return Scaler(**parts)


_StoredScaler = Annotated[
    Scaler,
    PlainValidator(_scaler),
    PlainSerializer(lambda scaler: {name: x.tolist() for name, x in scaler._asdict().items()}),
]


class Facts(BaseModel):
    """About the data, and what was learned from it besides the weights."""

    fingerprint: str
    pretrained: str | None = None  # tells one adopted encoder from another


@dataclasses.dataclass
class Run(abc.ABC):
    task: ClassVar[str]

    name: str  # of the model
    arguments: Arguments
    settings: Settings
    schema: Schema
    scalers: dict[str, _StoredScaler]  # by series
    facts: Facts

    def __post_init__(self) -> None:
        self.model: Any = None  # whatever `make_model` gives
        self.metrics: Metrics | None = None

    @abc.abstractmethod
    def make_model(self) -> nn.Module:
        """An untrained model. If it has a `config`, that holds its options."""

    @abc.abstractmethod
    def evaluate(
        self, source: Source, spelling: Spelling, team: Team, batch_size: int | None = None
    ) -> Metrics:
        """Scores under "test", beside any "baselines"; "scored" says on what."""

    @abc.abstractmethod
    def exported(self) -> tuple[nn.Module, dict[str, Tensor], str]:
        """For ONNX: a module in the data's units, a batch of two by name, and the output's name."""

    def build(self) -> None:
        """Creates the model from the seed, and spells out its options, since defaults change."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings.seed)
            self.model = self.make_model()
        if config := getattr(self.model, "config", None):
            self.arguments |= TypeAdapter(type(config)).dump_python(config)

    def check_size(self) -> None:
        """Refuses a model that memory cannot hold, before any of it is allocated."""
        with torch.device("meta"):
            weights = sum(p.numel() for p in self.make_model().parameters())
        needed, available = weights * _BYTES_TO_TRAIN, psutil.virtual_memory().total
        if needed > available:
            sizes = [name for name, value in self.arguments.items() if type(value) is int]
            largest = sorted(sizes, key=self.arguments.__getitem__, reverse=True)[:3]
            raise ValueError(
                f"a model of {weights:,} weights needs {needed / 2**30:,.0f} GiB to train, and "
                f"this machine has {available / 2**30:.0f} GiB; lower "
                + " or ".join(f"{name} ({self.arguments[name]})" for name in largest)
            )

    def read(self, source: Source, spelling: Spelling, team: Team) -> Table:
        """Data in the run's columns and step."""
        table = read_table(source, self.schema.respelt(spelling))
        team.report(table)
        return table

    def scaler_for(self, series: Series) -> Scaler:
        """A series that training never saw is scaled by its own values."""
        return self.scalers.get(series.key) or Scaler.of(series, self.schema.target or [])

    def describe(self) -> dict[str, Any]:
        """The contents of run.json."""
        fields = TypeAdapter(type(self)).dump_python(self)
        head = {"format": FORMAT, "tsfast": __version__, "task": self.task}
        return json.loads(to_json(head | {"model": fields.pop("name")} | fields))

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        """Without a model. Format 1 differs only in lacking fields that have defaults."""
        try:
            run = TypeAdapter(cls).validate_python(description | {"name": description.get("model")})
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        if description.get("format") == 1:
            run.arguments.setdefault("norm_eps", 1e-5)  # what its model was trained with
        shapes = {part.shape for scaler in run.scalers.values() for part in scaler}
        if shapes != {(len(run.schema.target or [""]),)}:
            raise ValueError("its scalers do not match its columns")
        return run
