"""One benchmark case: check every contender, time them in turns, and describe the result."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch

from tsfast.diagnostics import cases, parity
from tsfast.diagnostics.cases import Case, Where
from tsfast.diagnostics.timing import race

from .machine import environment
from .memory import peak_bytes
from .peers import add_peers
from .rows import store  # noqa: F401
from .shapes import Spec

OURS, GRAPHED = "tsfast", "tsfast as a CUDA graph"
Calls = dict[str, Callable[[], object]]

# The fp64 reference of a larger case is checked on fewer samples, or failing that fewer tokens.
_MOST_CHECKED = {"attention": 2**23, "ema": 2**21, "patches": 2**22}
# A peer only has to compute the same thing: within this share of each result's largest value.
_PEER_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1, torch.float16: 0.02}
_BYTES_PER_SCORE = 20  # that the attention peers hold at their peak


def _smaller(spec: Spec) -> Spec:
    """Large enough to take the same kernels."""
    most = _MOST_CHECKED.get(spec.family)
    if most is None:
        return spec
    shape = list(spec.args[:2] if spec.family == "patches" else spec.args[0])

    def size() -> int:
        return (
            int(np.prod(shape[:3])) * shape[2]
            if spec.family == "attention"
            else int(np.prod(shape))
        )

    while size() > most:
        axis = 0 if shape[0] > 1 else 2 if spec.family == "attention" else 1
        shape[axis] //= 2
    return dataclasses.replace(
        spec,
        args=(*shape, *spec.args[2:])
        if spec.family == "patches"
        else (tuple(shape), *spec.args[1:]),
    )


def checked_case(spec: Spec, on: Where) -> Case:
    return _smaller(spec).build(on)


def _require_same(
    name: str, got: dict[str, Any], expected: dict[str, Any], dtype: torch.dtype
) -> None:
    for key, value in got.items():
        error = (value.float() - expected[key].float()).abs().max()
        if not error <= _PEER_TOLERANCE[dtype] * expected[key].float().abs().max():
            raise AssertionError(f"{name} differs from {OURS} by {error:.3g} in the {key}")


def _free_bytes(device: str) -> int:
    return torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.virtual_memory().available


def _op_calls(
    spec: Spec, on: Where, compiled: bool, skipped: dict[str, str]
) -> tuple[Calls, list[str]]:
    parity.require(checked_case(spec, on).deviations())
    case = spec.build(on)
    skipped |= dict.fromkeys(add_peers(spec, case, compiled), "not installed")
    if spec.family == "attention":
        batch, heads, tokens, _ = spec.args[0]
        if _BYTES_PER_SCORE * batch * heads * tokens**2 > _free_bytes(on.device):
            stored = [name for name in case.peers if name != "FlexAttention"]
            skipped |= dict.fromkeys(stored, "out of memory")
            case.peers = {name: peer for name, peer in case.peers.items() if name not in stored}
    # Peers draw other dropout masks, so their formula is checked by the case without dropout.
    inputs = case.inputs if spec.backward else case.detached()
    expected = None if inputs.get("dropout_p") else parity.evaluate(case.ours, inputs)
    calls = {OURS: case.call(case.ours, spec.backward)}
    for name, function in (case.peers | case.unchecked | case.yardsticks).items():
        try:
            if expected is not None and name in case.peers:
                _require_same(name, parity.evaluate(function, inputs), expected, on.dtype)
            calls[name] = case.call(function, spec.backward)
        except Exception as error:  # a peer's failure is reported, not ours to mend
            skipped[name] = (
                "out of memory"
                if isinstance(error, torch.OutOfMemoryError)
                else f"failed: {str(error)[:120]}"
            )
    return calls, list(case.yardsticks)


def _model_calls(
    spec: Spec, on: Where, compiled: bool, skipped: dict[str, str], **options: Any
) -> Calls:
    name, shape = spec.args
    x = torch.randn(shape, device=on.device)
    ours, twin = (model.to(on.device) for model in cases.model_pair(name, shape, **options))
    losses = [
        parity.evaluate(functools.partial(cases.loss_of, model.eval()), {"x": x})
        for model in (ours, twin)
    ]
    _require_same("the twin", losses[1], losses[0], torch.float32)
    calls = {
        OURS: cases.training_step(ours.train(), x, on.dtype),
        "twin": cases.training_step(twin.train(), x, on.dtype),
    }
    if compiled:
        other = cases.model_pair(name, shape, **options)[1]
        calls["compiled twin"] = cases.training_step(
            other, x, on.dtype, torch.compile(other, dynamic=False)
        )
    if on.device == "cuda":
        for title, model in zip(
            (GRAPHED, "twin as a CUDA graph"), cases.model_pair(name, shape, **options), strict=True
        ):
            step = cases.training_step(model, x, on.dtype, graph=True)
            try:
                step()
                calls[title] = step
            except RuntimeError as error:
                skipped[title] = f"failed: {str(error)[:120]}"
    return calls


def measure(
    spec: Spec, on: Where, seconds: float, compiled: bool = True
) -> tuple[dict[str, Any], Calls]:
    """The row to store, and the calls that were timed."""
    torch.manual_seed(0)
    torch.compiler.reset()
    skipped: dict[str, str] = {}
    calls, yardsticks = (
        (_model_calls(spec, on, compiled, skipped), [GRAPHED])
        if spec.family == "model"
        else _op_calls(spec, on, compiled, skipped)
    )
    times = race(calls, seconds)
    medians = {name: statistics.median(own) for name, own in times.items()}
    peers = [name for name in calls if name != OURS and name not in yardsticks]
    ratios = {name: median / medians[OURS] for name, median in medians.items()}
    best = min(peers, key=medians.__getitem__, default=None)
    targets = [
        {
            "against": target.against,
            "wanted": target.ratio,
            "measured": ratios.get(best or "" if target.against == "best" else target.against),
        }
        for target in (spec.gpu if on.device == "cuda" else spec.cpu)
    ]
    contenders = {
        name: {
            "quartiles_ms": [
                float(f"{1e3 * q:.4g}") for q in np.quantile(times[name], [0.25, 0.5, 0.75])
            ],
            "turns": len(times[name]),
            "peak_mib": round(peak_bytes(calls[name], on.device) / 2**20, 1)
            if name in (OURS, best, "twin") and spec.family != "ema"
            else None,
        }
        for name in calls
    }
    row = {
        "name": spec.name,
        "family": spec.family,
        "dtype": str(on.dtype).removeprefix("torch."),
        "pass": "training step"
        if spec.family == "model"
        else "forward and backward"
        if spec.backward
        else "forward",
        "best_peer": best,
        "contenders": contenders,
        "not_run": skipped,
        "targets": targets,
    }
    return row | environment(on.device), calls
