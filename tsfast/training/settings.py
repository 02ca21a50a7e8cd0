"""What a user can say about a training. Light to import: the commands build their help from it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator

from ..configs import Config, Count, Integer, Rate
from ..data.options import ReadOptions

Arguments = dict[str, Any]  # of a model's constructor, whose config validates them


class Settings(Config):
    split: tuple[int | float, ...] | None = Field(
        default=None,
        description="Training, validation and test rows, or fractions; by default 0.7,0.1,0.2.",
    )
    epochs: Count = Field(default=10, description="At most so many.")
    max_steps: Count | None = Field(default=None, description="At most so many optimiser steps.")
    patience: Count = Field(
        default=3, description="Stop after so many epochs without a better validation loss."
    )
    batch_size: Count = Field(default=32, description="Windows per step, over all processes.")
    learning_rate: Rate = Field(default=1e-3, description="The peak rate.")
    schedule: Literal["cosine", "halving"] = "cosine"
    weight_decay: Rate = 0.01
    clip: Rate | None = 1.0  # the gradient's norm
    average: Rate = 0.0  # validate and keep a moving average of the weights over this many epochs
    seed: Annotated[Integer, Field(ge=0, lt=2**64)] = Field(default=0, description="By default 0.")
    precision: Literal["fp32", "bf16"] = Field(default="fp32", description="fp32 or bf16.")
    accumulate: Count = Field(
        default=1, description="Cut each batch into so many parts, to save memory."
    )
    checkpointing: bool = Field(
        default=False, description="Recompute encoder layers in the backward pass, to save memory."
    )
    sequence_parallel: Count = Field(
        default=1, description="Under torchrun, so many processes share each window."
    )
    cuda_graph: bool = Field(
        default=False,
        description="On one GPU, launch each forward and backward pass as one CUDA graph.",
    )
    device: str | None = Field(
        default=None,
        exclude=True,
        description="cpu, cuda, cuda:1 or mps; by default a GPU if there is one.",
    )

    @field_validator("device", mode="before")
    @classmethod
    def _device_name(cls, device: object) -> str | None:
        return None if device is None else str(device)

    @field_validator("split", mode="before")
    @classmethod
    def _three_parts(cls, split: object) -> object:
        if split is None:
            return None
        parts = split if isinstance(split, list | tuple) else ()
        valid = len(parts) == 3 and all(
            isinstance(n, int | float) and 0 < n < math.inf for n in parts
        )
        if valid and (all(part % 1 == 0 for part in parts) or sum(parts) < 1 + 1e-9):
            return parts
        raise ValueError(
            f"must be three row counts, or three fractions that sum to at most 1; got {split}"
        )

    def over(self, defaults: Self) -> Self:
        """The defaults, with each setting that was given here in its place."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return defaults.model_copy(update=given)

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


class Options(NamedTuple):
    """A user's keywords, sorted by whom they concern."""

    reading: ReadOptions
    settings: Settings
    model: Mapping[str, object]

    @classmethod
    def of(cls, **given: object) -> Self:
        reading = {name: given.pop(name) for name in ReadOptions.model_fields if name in given}
        settings = {name: given.pop(name) for name in Settings.model_fields if name in given}
        return cls(ReadOptions.of(reading), Settings.of(settings), given)

    def arguments(self, defaults: Mapping[str, object], **fixed: object) -> Arguments:
        """The model's options over `defaults`, beside the sizes that the task has `fixed`."""
        for name in self.model.keys() & fixed.keys():
            raise ValueError(f"{name} is not an option of the model; here it is {fixed[name]}")
        return {**fixed, **defaults, **self.model, **fixed}


class Output(NamedTuple):
    """Where a run is stored while it trains."""

    folder: Path | None = None
    resume: bool = False
    overwrite: bool = False
