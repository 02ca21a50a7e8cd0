"""How a model is trained."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from ..data.splits import check_split
from ..reference.models.base import check_sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    split: Sequence[float] | None = None  # rows or fractions; by default 70/10/20
    epochs: int = 10
    max_steps: int | None = None
    patience: int = 3  # epochs without a better validation loss
    batch_size: int = 32  # over all processes and accumulated parts
    learning_rate: float = 1e-3
    schedule: Literal["cosine", "halving"] = "cosine"
    weight_decay: float = 0.01
    clip: float | None = 1.0  # the gradient's norm
    average: float = 0.0  # validate and keep a moving average of the weights over this many epochs
    seed: int = 0
    precision: Literal["fp32", "bf16"] = "fp32"
    accumulate: int = 1  # parts of a batch, to save memory
    checkpointing: bool = False  # recompute each encoder layer in the backward pass
    sequence_parallel: int = 1  # processes that share each window
    cuda_graph: bool = False  # replay each forward and backward pass in one launch

    def __post_init__(self) -> None:
        check_split(self.split)
        names = ("epochs", "max_steps", "patience", "batch_size", "accumulate", "sequence_parallel")
        check_sizes(**{name: value for name in names if (value := getattr(self, name)) is not None})
        for name, choices in (("schedule", ("cosine", "halving")), ("precision", ("fp32", "bf16"))):
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"{name} must be {' or '.join(choices)}; got {getattr(self, name)!r}"
                )
        for name in ("learning_rate", "weight_decay", "average", "clip", "seed"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise ValueError(f"{name} must be a number of at least 0; got {value!r}")

    def rate_factor(self, step: int, per_epoch: int, total: int) -> float:
        if self.schedule == "halving":
            return 0.5 ** max(0, step // per_epoch - 1)
        warm_up = max(1, total // 20)
        if step < warm_up:
            return (step + 1) / warm_up
        return 0.5 + 0.5 * math.cos(math.pi * (step - warm_up) / max(1, total - warm_up))


# A resumed run may change these: they say how long it goes on, or where it runs.
FREE_ON_RESUME = (
    "epochs",
    "max_steps",
    "patience",
    "accumulate",
    "checkpointing",
    "sequence_parallel",
    "cuda_graph",
)

_DEFAULTS: dict[str, dict[str, Any]] = {
    "emaformer": {"average": 0.5},
    "freeformer": {"learning_rate": 1e-4, "schedule": "halving", "weight_decay": 0.0, "clip": None},
    "tsformer": {"learning_rate": 5e-4, "batch_size": 64, "average": 0.5},
    "pretrain": {"batch_size": 16},
    "classify": {"learning_rate": 1e-2, "batch_size": 16, "epochs": 300, "patience": 300},
}


def take(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the options that are fields of the dataclass `kind`."""
    return {f.name: options.pop(f.name) for f in dataclasses.fields(kind) if f.name in options}


def settings_for(kind: str, options: dict[str, Any]) -> Settings:
    """Takes its fields out of `options`."""
    return Settings(**(_DEFAULTS[kind] | take(Settings, options)))
