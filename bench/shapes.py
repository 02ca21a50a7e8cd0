"""What is measured, and each target's figure."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

from tsfast.diagnostics import cases
from tsfast.diagnostics.cases import Case, Where


@dataclasses.dataclass(frozen=True)
class Target:
    against: str  # a contender, or "best" for the fastest peer
    ratio: float  # its time over ours must be at least this


@dataclasses.dataclass(frozen=True)
class Spec:
    family: str
    args: tuple[Any, ...]
    label: str
    cpu: tuple[Target, ...] = ()
    gpu: tuple[Target, ...] = ()
    backward: bool = True
    quick: bool = False  # part of the quick mode
    gpu_only: bool = False

    @property
    def name(self) -> str:
        return f"{self.family} {self.label}" + ", forward" * (not self.backward)

    def build(self, on: Where) -> Case:
        return _BUILDERS[self.family](on, *self.args)


_BUILDERS: dict[str, Callable[..., Case]] = {
    "ema": cases.ema_case,
    "attention": cases.attention_case,
    "patches": cases.patch_case,
    "patchify": cases.unfold_case,
    "gated": cases.gated_case,
    "encoder": cases.encoder_case,
}
_NOT_SLOWER = (Target("best", 1),)


def _ema(shape: tuple[int, ...], rate: str = "fixed", **flags: bool) -> list[Spec]:
    label, numbers = f"{list(shape)}" + f", {rate}" * (rate != "fixed"), 1
    for size in shape:
        numbers *= size
    large = numbers >= 0.9 * 2**20
    cpu = (Target("copy", 1 / 1.5), Target("lfilter", 3)) if large else _NOT_SLOWER
    gpu = (Target("copy", 0.85),) if large else _NOT_SLOWER
    # A longer loop takes too long to time, so the target's other form holds.
    both = (Target("step loop", 10),) if shape[1] <= MOST_LOOP_STEPS else (Target("copy", 1 / 1.5),)
    return [
        Spec("ema", (shape, rate), label, cpu, gpu, backward=False, **flags),
        Spec(
            "ema",
            (shape, rate),
            label,
            both,
            (Target("copy", 0.8),) if large else _NOT_SLOWER,
            **flags,
        ),
    ]


def _attention(
    shape: tuple[int, ...], bias: str, rates: tuple[float, ...] = (0.0, 0.1), **flags: bool
) -> list[Spec]:
    specs, wide = [], shape[3] >= 64
    for p in rates:
        cpu: tuple[Target, ...] = (Target("best", 2 if wide else 3),)
        gpu: tuple[Target, ...] = (Target("best", 2), Target("SDPA with no bias", 1 / 1.3))
        if p:
            cpu, gpu = (Target("best", 3 if wide else 5),), (Target("best", 2),)
        elif bias == "enhanced":
            cpu = gpu = (Target("best", 1.2), Target("eager formula", 3))
        label = f"{list(shape)}, {bias}" + f", dropout {p}" * bool(p)
        specs.append(Spec("attention", (shape, bias, p), label, cpu, gpu, **flags))
    return specs


def _patches(*args: int, **flags: bool) -> Spec:
    rows, steps, length, stride, size = args
    label = f"[{rows}, {steps}], patch {length}, stride {stride}, D {size}"
    cpu = (Target("best", 2), Target("embed, then gather", 10))
    return Spec("patches", args, label, cpu, (Target("best", 2),), **flags)


def _model(
    name: str, shape: tuple[int, ...], cpu: float, compiled: float, eager: float, **flags: bool
) -> Spec:
    gpu = (Target("compiled twin", compiled), Target("twin", eager))
    return Spec(
        "model", (name, shape), f"{name} {list(shape)}", (Target("best", cpu),), gpu, **flags
    )


MOST_LOOP_STEPS = 8192
OPS = [
    *_attention((224, 8, 96, 16), "relative", quick=True),
    *_attention((16, 8, 321, 64), "enhanced", quick=True),
    *_ema((224, 8192), quick=True),
    _patches(1656, 2016, 12, 12, 96, quick=True),
    Spec(
        "gated", (224, 96, 128), "[224, 96], D 128", (Target("best", 5),), _NOT_SLOWER, quick=True
    ),
    *_attention((256, 4, 168, 24), "relative"),
    *_attention((8, 8, 2048, 16), "relative"),
    *_attention((32, 8, 7, 64), "enhanced"),
    *_attention((4, 8, 862, 64), "enhanced"),
    *_attention((8, 8, 862, 16), "both"),
    *_ema((32, 720, 321)),
    *_ema((1, 2**24)),
    *_ema((224, 96)),
    *_ema((10272, 96)),
    *_ema((8, 2**20)),
    *_ema((32, 8192, 7)),
    *_ema((224, 8192), "scales"),
    *_ema((32, 8192, 7), "learned"),
    _patches(64, 2**16, 16, 12, 128),
    Spec("patchify", (1656, 2016, 12), "[1656, 2016], patch 12", _NOT_SLOWER, _NOT_SLOWER),
    Spec("encoder", ((224, 96, 128), 8, 256), "[224, 96, 128], relative", _NOT_SLOWER, _NOT_SLOWER),
    *_attention((1, 8, 16384, 32), "relative"),
    *_attention((8192, 8, 96, 16), "relative", gpu_only=True),
    *_attention((8, 8, 4096, 64), "tables", gpu_only=True),
    *_ema((8192, 16384), gpu_only=True),
    *_ema((512, 720, 320), gpu_only=True),
    _patches(52992, 2016, 12, 12, 96, gpu_only=True),
]
MODELS = [
    _model("EMAformer", (32, 96, 7), 3.5, 2, 4, quick=True),
    _model("TSFormer", (128, 2016, 1), 2, 2, 4, quick=True),
    _model("FreEformer", (32, 96, 7), 1.4, 1.5, 3, quick=True),
    _model("FreEformer", (16, 96, 321), 2, 1.5, 3),
]
# Small enough for Triton's interpreter, to rehearse a GPU run.
TINY = [
    *_attention((2, 2, 20, 16), "both", (0.1,)),
    *_ema((4, 32)),
    _patches(4, 96, 12, 12, 16),
    _model("FreEformer", (2, 8, 3), 1.4, 1.5, 3),
]


def untuned(seed: int) -> list[Spec]:
    """Shapes that nothing was tuned to, small and large. None may be slower than plain PyTorch."""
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
    return [
        dataclasses.replace(spec, label=f"{spec.label} (drawn)", cpu=_NOT_SLOWER, gpu=_NOT_SLOWER)
        for spec in specs
    ]
