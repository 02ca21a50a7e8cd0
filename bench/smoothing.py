"""The cases of `moving_average` and `holt`, over dimension 1, beside what users write instead."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tsfast
from tsfast import reference
from tsfast.diagnostics.cases import Case, Where
from tsfast.diagnostics.parity import Function


def _padded(x: Tensor, size: int) -> Tensor:
    first, last = (end.repeat_interleave(size // 2, 1) for end in (x[:, :1], x[:, -1:]))
    return torch.cat([first, x, last], 1)


def _pooled(x: Tensor, size: int, dim: int) -> Tensor:
    series = _padded(x, size).movedim(dim, -1)
    return F.avg_pool1d(series, size, stride=1).movedim(-1, dim)


def _by_running_sums(x: Tensor, size: int, dim: int) -> Tensor:
    sums = torch.cat([torch.zeros_like(x[:, :1]), _padded(x, size)], dim).cumsum(dim)
    return (sums[:, size:] - sums[:, :-size]) / size


def moving_average_case(on: Where, shape: tuple[int, ...], size: int) -> Case:
    inputs = {"x": on.randn(*shape), "size": size, "dim": 1}
    peers: dict[str, Function] = {"avg_pool1d": _pooled, "running sums": _by_running_sums}
    return Case(inputs, tsfast.moving_average, reference.moving_average, peers)


def holt_loop(x: Tensor, alpha: float, beta: float, dim: int) -> tuple[Tensor, Tensor]:
    steps = x.unbind(dim)
    levels, slopes = [steps[0]], [steps[1] - steps[0]]
    for step in steps[1:]:
        levels.append(torch.lerp(levels[-1] + slopes[-1], step, alpha))
        slopes.append(torch.lerp(slopes[-1], levels[-1] - levels[-2], beta))
    return torch.stack(levels, dim), torch.stack(slopes, dim)


def holt_case(on: Where, shape: tuple[int, ...]) -> Case:
    inputs = {"x": on.randn(*shape), "alpha": 0.3, "beta": 0.1, "dim": 1}
    peers: dict[str, Function] = {"doubling in torch": reference.holt, "step loop": holt_loop}
    return Case(inputs, tsfast.holt, reference.holt, peers)
