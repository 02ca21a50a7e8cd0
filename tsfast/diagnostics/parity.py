"""The derived tolerance: against fp64, twice plain PyTorch's error plus a rounding floor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = dict[str, Any]
Function = Callable[..., Any]  # returns a tensor, or a tuple of them

# In units of the dtype's epsilon times the largest exact value. fp32 needs room for sums taken in
# another order; half types are summed in fp32 and need room only for their last rounding.
_FLOOR = {torch.float32: 16, torch.float16: 2, torch.bfloat16: 2}
_FEW = 64


class Deviation(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def evaluate(function: Function, inputs: Inputs, draw: int = 0) -> dict[str, Tensor]:
    """The output, and the gradient of each input that requires one, under a fixed seed.

    `draw` picks the random gradient of the output.
    """
    leaves = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.requires_grad}
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        torch.manual_seed(0)
        outs = as_tuple(function(**inputs))
    results = {f"output {n + 1}" if n else "output": out.detach() for n, out in enumerate(outs)}
    if leaves:
        # Rounded so that every dtype is given the same numbers.
        generator = torch.Generator().manual_seed(1 + draw)
        given = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outs]
        grads = torch.autograd.grad(outs, list(leaves.values()), given, materialize_grads=True)
        results |= {f"gradient of {name}": g for name, g in zip(leaves, grads, strict=True)}
    return results


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    placed = value.cpu() if value.is_mps else value  # Apple's GPUs have no fp64
    if not value.is_floating_point():
        return placed
    wide = placed.detach().double()
    blocked = wide == torch.finfo(value.dtype).min
    return wide.masked_fill(blocked, torch.finfo(wide.dtype).min).requires_grad_(
        value.requires_grad
    )


def in_fp64(inputs: Inputs) -> Inputs:
    return {name: _widened(value) for name, value in inputs.items()}


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def _error(got: Tensor, exact: Tensor) -> float:
    if got.shape != exact.shape:
        return torch.inf
    got = got.to(exact.device)
    same = (got == exact) | (got.isnan() & exact.isnan())
    return _largest(torch.where(same, 0.0, got - exact).nan_to_num(torch.inf, torch.inf, torch.inf))


def compare(
    got: dict[str, Tensor], plain: dict[str, Tensor], exact: dict[str, Tensor]
) -> list[Deviation]:
    """Each result is judged on its own scale."""
    coarsest = max((x.dtype for x in plain.values()), key=lambda dtype: torch.finfo(dtype).eps)
    floor = _FLOOR[coarsest] * torch.finfo(coarsest).eps
    deviations = []
    for name, truth in exact.items():
        plain_error = _error(plain[name], truth)
        # Where plain PyTorch overflows, it sets no standard.
        allowed = 2 * plain_error if plain_error < torch.inf else 0.0
        allowed += floor * _largest(truth.nan_to_num(0.0, 0.0, 0.0))
        deviations.append(Deviation(name, _error(got[name], truth), allowed))
    return deviations


def deviations(function: Function, reference: Function, inputs: Inputs) -> list[Deviation]:
    sides = (function, inputs), (reference, inputs), (reference, in_fp64(inputs))
    results = [evaluate(*side) for side in sides]
    found = compare(*results)
    doubtful = [d.name for d in found if not d.ok and results[2][d.name].numel() < _FEW]
    if not doubtful:
        return found
    # The error of a handful of numbers is too noisy to compare: sample more, on both sides.
    runs = [[evaluate(*side, draw) for draw in range(8)] for side in sides]
    pooled = compare(*({n: torch.stack([r[n] for r in run]) for n in run[0]} for run in runs))
    return [new if old.name in doubtful else old for old, new in zip(found, pooled, strict=True)]


def require(found: list[Deviation]) -> None:
    failures = [f"{d.name} is off by {d.error:.3g} > {d.allowed:.3g}" for d in found if not d.ok]
    if failures:
        raise AssertionError("; ".join(failures))
