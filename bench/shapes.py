"""What is measured."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

from tsfast.diagnostics import cases
from tsfast.diagnostics.cases import Case, Where

from . import smoothing

SCANS = ("ema", "holt")  # compiling their peers would unroll a loop over the steps
_BUILDERS: dict[str, Callable[..., Case]] = {
    "ema": cases.ema_case,
    "moving_average": smoothing.moving_average_case,
    "holt": smoothing.holt_case,
    "attention": cases.attention_case,
    "patches": cases.patch_case,
    "patchify": cases.unfold_case,
    "gated": cases.gated_case,
    "encoder": cases.encoder_case,
}


@dataclasses.dataclass(frozen=True)
class Spec:
    family: str
    args: tuple[Any, ...]  # of the family's builder; a model's are its name, shape and dropout
    label: str
    backward: bool = True
    quick: bool = False  # part of `make bench`
    heavy: bool = False  # its peers take so long that only `make bench-full` runs it
    gpu_only: bool = False

    @property
    def name(self) -> str:
        return f"{self.family} {self.label}" + ", forward" * (not self.backward)

    def build(self, on: Where) -> Case:
        return _BUILDERS[self.family](on, *self.args)


def _with_dropout(label: str, p: float) -> str:
    return f"{label}, dropout {p}" if p else label


def _passes(family: str, args: tuple[Any, ...], label: str, **flags: bool) -> list[Spec]:
    """The forward pass alone, which is never heavy, and both passes."""
    both = Spec(family, args, label, **flags)
    return [dataclasses.replace(both, backward=False, heavy=False), both]


def _ema(shape: tuple[int, ...], rate: str = "fixed", **flags: bool) -> list[Spec]:
    label = f"{list(shape)}" if rate == "fixed" else f"{list(shape)}, {rate}"
    return _passes("ema", (shape, rate), label, **flags)


def _smoothing(shape: tuple[int, ...], size: int = 25) -> list[Spec]:
    return [
        *_passes("moving_average", (shape, size), f"{list(shape)}, size {size}"),
        *_passes("holt", (shape,), f"{list(shape)}"),
    ]


def _attention(
    shape: tuple[int, ...], bias: str, rates: tuple[float, ...] = (0.0, 0.1), **flags: bool
) -> list[Spec]:
    label = f"{list(shape)}, {bias}"
    return [Spec("attention", (shape, bias, p), _with_dropout(label, p), **flags) for p in rates]


def _patches(*args: int, **flags: bool) -> Spec:
    rows, steps, length, stride, size = args
    label = f"[{rows}, {steps}], patch {length}, stride {stride}, D {size}"
    return Spec("patches", args, label, **flags)


def _model(
    name: str, shape: tuple[int, ...], rates: tuple[float, ...] = (0.1, 0.0), **flags: bool
) -> list[Spec]:
    label = f"{name} {list(shape)}"
    return [Spec("model", (name, shape, p), _with_dropout(label, p), **flags) for p in rates]


OPS = [
    *_attention((224, 8, 96, 16), "relative", quick=True),
    *_attention((16, 8, 321, 64), "enhanced", quick=True),
    *_ema((224, 8192), quick=True),
    _patches(1656, 2016, 12, 12, 96, quick=True),
    Spec("gated", (224, 96, 128), "[224, 96], D 128", quick=True),
    *_attention((256, 4, 168, 24), "relative"),
    *_attention((8, 8, 2048, 16), "relative", heavy=True),
    *_attention((1, 8, 2048, 16), "relative"),
    *_attention((32, 8, 7, 64), "enhanced"),
    *_attention((4, 8, 862, 64), "enhanced", heavy=True),
    *_attention((8, 8, 862, 16), "both", heavy=True),
    *_ema((32, 720, 321)),
    *_ema((1, 2**24), heavy=True),
    *_ema((224, 96)),
    *_ema((10272, 96)),
    *_ema((8, 2**20), heavy=True),
    *_ema((32, 8192, 7)),
    *_ema((224, 8192), "scales"),
    *_ema((32, 8192, 7), "learned"),
    *_smoothing((32, 96, 7)),
    *_smoothing((16, 336, 321)),
    *_smoothing((512, 2048)),
    _patches(64, 2**16, 16, 12, 128),
    Spec("patchify", (1656, 2016, 12), "[1656, 2016], patch 12"),
    Spec("encoder", ((224, 96, 128), 8, 256), "[224, 96, 128], relative", heavy=True),
    *_attention((1, 8, 16384, 32), "relative", heavy=True),
    *_attention((8192, 8, 96, 16), "relative", gpu_only=True),
    *_attention((8, 8, 4096, 64), "tables", gpu_only=True),
    *_ema((8192, 16384), gpu_only=True),
    *_ema((512, 720, 320), gpu_only=True),
    _patches(52992, 2016, 12, 12, 96, gpu_only=True),
]
MODELS = [
    *_model("EMAformer", (32, 96, 7), quick=True),
    *_model("TSFormer", (128, 2016, 1), quick=True),
    *_model("FreEformer", (32, 96, 7), (0.2, 0.0), quick=True),
    *_model("FreEformer", (16, 96, 321), (0.2, 0.0)),
]
# Small enough for Triton's interpreter, to rehearse a GPU run.
TINY = [
    *_attention((2, 2, 20, 16), "both", (0.1,)),
    *_ema((4, 32)),
    _patches(4, 96, 12, 12, 16),
    *_model("FreEformer", (2, 8, 3), (0.1,)),
]


def untuned(seed: int) -> list[Spec]:
    """Shapes that nothing was tuned to, small and large."""
    draw, specs = random.Random(seed).randint, []
    for scale in (1, 12):
        rows, tokens = draw(1, 4) * scale, draw(5, 30) * scale
        attention = _attention(
            (rows // 3 + 1, draw(1, 8), tokens, 4 * draw(1, 20)), "tables", (0.0,)
        )
        enhanced = _attention(
            (rows, draw(1, 8), tokens // 2 + 2, 4 * draw(1, 20)), "enhanced", (0.1,)
        )
        patches = _patches(
            rows * scale, 200 * draw(1, 3) * scale, draw(8, 40), draw(4, 24), 8 * draw(2, 30)
        )
        specs += [*attention, *enhanced, *_ema((rows, tokens * scale, draw(1, 40))), patches]
    return [dataclasses.replace(spec, label=f"{spec.label} (drawn)") for spec in specs]


CASES = [*MODELS, *OPS, *untuned(2027)]
