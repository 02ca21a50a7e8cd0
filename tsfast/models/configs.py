"""The types of the models' options and results: all that they share with their plain twins."""

from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator
from torch import Tensor

from ..configs import Config, Count, Integer, Rate
from ..reference.biases import MAX_DISTANCE, Enhance, check_bias_options

CALENDAR_SIZES = {"hour": 24, "weekday": 7, "weekend": 2, "month": 12, "holiday": 2}
CALENDAR_WIDTH = 8
_DEFAULT_DISTANCE = 512

# Far above any model in use: a slip of the finger is refused before it fills the memory.
Width = Annotated[Count, Field(le=2**14)]
HiddenWidth = Annotated[Count, Field(le=2**16)]
Depth = Annotated[Count, Field(le=256)]
Steps = Annotated[Count, Field(le=MAX_DISTANCE)]
Window = Annotated[Integer, Field(ge=0, lt=2**30)]
Share = Annotated[Rate, Field(le=1)]
Dropout = Annotated[Rate, Field(lt=1)]


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size.__index__() < 1:
            raise ValueError(f"{name} must be an integer of at least 1; got {size!r}")


class EncoderConfig(Config):
    d_model: Width
    heads: Width
    layers: Depth
    d_ff: HiddenWidth
    dropout: Dropout
    # Added to each window's variance. It only keeps a constant window from a division by zero: a
    # larger one would blind the model to any series whose changes are smaller than its root.
    norm_eps: Annotated[Rate, Field(gt=0)] = 1e-20

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.d_model % self.heads:
            got = f"{self.d_model} and {self.heads}"
            raise ValueError(f"d_model must be a multiple of heads; got {got}")
        return self


class EMAformerConfig(EncoderConfig):
    d_model: Width = 128
    heads: Width = 8
    layers: Depth = 3
    d_ff: HiddenWidth = 256
    dropout: Dropout = 0.1
    alpha: float | tuple[float, ...] = 0.3  # several give several scales; 1 turns smoothing off
    learn_alpha: bool = False
    alpha_per_variable: bool = False
    calendar: bool = True
    holiday: bool = False  # the calendar has a fifth column
    elapsed: bool = False  # embed the time since the window's start
    positions: bool = True  # without them, inputs may have any length
    relative_bias: bool = True
    max_distance: Steps | None = None  # by default one less than the tokens, at most 512
    enhance: Enhance = None
    window: Window | None = None  # below the top layer, a token sees this many on either side
    patch_len: Steps = 1
    mix_channels: bool = False
    difference_weight: Rate = 0.0  # of the loss on first differences, against lagging forecasts
    gate_weight: Rate = 0.0  # of the loss that opens the gate where the series moves fast

    @field_validator("alpha", mode="before")
    @classmethod
    def _is_rates(cls, alpha: object) -> object:
        rates = alpha if isinstance(alpha, list | tuple) else [alpha]
        if not 0 < len(rates) <= 16 or not all(isinstance(rate, Real) for rate in rates):
            raise ValueError(f"must be a number, or up to 16 of them; got {alpha!r:.80}")
        return alpha

    @model_validator(mode="before")
    @classmethod
    def _is_enhancement(cls, options: Any) -> Any:
        check_bias_options(None, options.get("enhance"))
        return options

    def tokens(self, lookback: int) -> int:
        if lookback < self.patch_len:
            got = self.patch_len
            raise ValueError(f"patch_len must be at most the lookback, {lookback}; got {got}")
        return lookback // self.patch_len

    def distance(self, lookback: int) -> int | None:
        """How far the relative bias reaches."""
        if not self.relative_bias:
            return None
        window = _DEFAULT_DISTANCE if self.window is None else self.window
        return self.max_distance or min(self.tokens(lookback) - 1, _DEFAULT_DISTANCE, window)

    @property
    def calendar_sizes(self) -> list[int]:
        return list(CALENDAR_SIZES.values())[: 4 + self.holiday] if self.calendar else []


class FreEformerConfig(EncoderConfig):
    d_model: Width = 512
    heads: Width = 8
    layers: Depth = 2
    d_ff: HiddenWidth = 512
    dropout: Dropout = 0.2
    embed_size: Annotated[Count, Field(le=1024)] = 16
    enhance_per_head: bool = False
    detrend: bool = False


class TSFormerConfig(EncoderConfig):
    d_model: Width = 96
    heads: Width = 4
    layers: Depth = 4
    d_ff: HiddenWidth = 384
    dropout: Dropout = 0.1
    patch_len: Steps = 12
    stride: Steps | None = None  # below patch_len, patches overlap
    window: Window | None = None  # a token sees this many on either side
    decoder_layers: Depth = 1
    mask_ratio: Share = 0.75
    mask_block: Steps = 1
    output: Literal["tanh", "sigmoid"] | None = None  # for bounded data, which is not normalised

    @model_validator(mode="after")
    def _patches_leave_no_gap(self) -> Self:
        if self.step > self.patch_len:
            most = self.patch_len
            raise ValueError(f"stride must be at most patch_len, {most}; got {self.stride}")
        return self

    @property
    def step(self) -> int:
        return self.stride or self.patch_len

    def patches(self, lookback: int) -> int:
        check_sizes(lookback=lookback)
        if lookback < self.patch_len:
            least = self.patch_len
            raise ValueError(f"lookback must be at least patch_len, {least}; got {lookback}")
        return (lookback - self.patch_len) // self.step + 1


class Reconstruction(NamedTuple):
    loss: Tensor
    reconstruction: Tensor  # [B, C, N, patch_len]: the patches, with the hidden ones predicted
    mask: Tensor  # [B, C, N], True where hidden
