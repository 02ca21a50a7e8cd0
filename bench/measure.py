"""One benchmark case: check every contender, time them in turns, and describe the result."""

import copy
import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from tsfast.diagnostics import cases, parity
from tsfast.diagnostics.cases import Case, Where
from tsfast.diagnostics.timing import race

from .kernels_off import kernels_off
from .machine import environment
from .memory import peak_bytes
from .peers import add_peers, compile_peer
from .rows import KERNELS_OFF, OURS, Row, store  # noqa: F401
from .shapes import SCANS, Spec

GRAPHED = "tsfast as a CUDA graph"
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
    inputs = case.inputs if spec.backward else case.detached()
    expected = parity.evaluate(case.ours, inputs)
    calls = {OURS: case.call(case.ours, spec.backward)}
    for name, function in (case.peers | case.unchecked | case.yardsticks).items():
        try:
            # torch draws other dropout masks, so the case without dropout checks those peers.
            if name in case.peers and (KERNELS_OFF in name or not inputs.get("dropout_p")):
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
    spec: Spec, on: Where, compiled: bool, skipped: dict[str, str]
) -> tuple[Calls, list[str]]:
    name, shape, dropout = spec.args
    x = torch.randn(shape, device=on.device)
    ours, twin = (model.to(on.device) for model in cases.model_pair(name, shape, dropout=dropout))
    calls: Calls = {}
    losses: dict[str, dict[str, Tensor]] = {}

    def enter(title: str, original: torch.nn.Module) -> None:
        """Each contender trains a copy of its own."""
        model = copy.deepcopy(original).train()
        forward = compile_peer(model, on.device) if title.startswith("compiled") else model
        if KERNELS_OFF in title:
            forward = kernels_off(forward)
        # Inductor draws other hidden patches on a GPU.
        if not dropout and (on.device == "cpu" or not title.startswith("compiled")):
            loss = functools.partial(cases.loss_of, model, forward=forward)
            losses[title] = parity.evaluate(loss, {"x": x})
            _require_same(title, losses[title], losses[OURS], torch.float32)
        calls[title] = cases.training_step(model, x, on.dtype, forward)

    enter(OURS, ours)
    for prefix in ("", "compiled ") if compiled else ("",):
        enter(prefix + "twin", twin)
        enter(prefix + KERNELS_OFF, ours)
    graphed = {GRAPHED: ours, "twin as a CUDA graph": twin} if on.device == "cuda" else {}
    for title, model in graphed.items():
        step = cases.training_step(model.train(), x, on.dtype, graph=True)
        try:
            step()
            calls[title] = step
        except RuntimeError as error:
            skipped[title] = f"failed: {str(error)[:120]}"
    return calls, [GRAPHED]


def contenders(
    spec: Spec, on: Where, compiled: bool = True
) -> tuple[Calls, list[str], dict[str, str]]:
    """The checked calls, those among them that are no peers, and why any other was left out."""
    torch.manual_seed(0)
    torch.compiler.reset()
    skipped: dict[str, str] = {}
    build = _model_calls if spec.family == "model" else _op_calls
    calls, yardsticks = build(spec, on, compiled, skipped)
    return calls, yardsticks, skipped


def measure(spec: Spec, on: Where, seconds: float, compiled: bool = True) -> tuple[Row, Calls]:
    """The row to store, and the calls that were timed."""
    calls, yardsticks, skipped = contenders(spec, on, compiled)
    times = race(calls, seconds)
    peers = [name for name in calls if name != OURS and name not in yardsticks]
    best = min(peers, key=lambda name: statistics.median(times[name]), default=None)

    def summary(name: str) -> Row:
        quartiles = np.quantile(times[name], [0.25, 0.5, 0.75])
        found: Row = {
            "quartiles_ms": [float(f"{1e3 * seconds:.4g}") for seconds in quartiles],
            "turns": len(times[name]),
        }
        if name in (OURS, best) and spec.family not in SCANS:
            found["peak_mib"] = round(peak_bytes(calls[name], on.device) / 2**20, 1)
        return found

    passes = "forward and backward" if spec.backward else "forward"
    row = {
        "name": spec.name,
        "family": spec.family,
        "dtype": str(on.dtype).removeprefix("torch."),
        "pass": "training step" if spec.family == "model" else passes,
        "peers": peers,
        "contenders": {name: summary(name) for name in calls},
        "not_run": skipped,
    }
    return row | environment(on.device), calls
