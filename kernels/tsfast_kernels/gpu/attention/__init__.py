"""Launchers of GPU attention."""

from typing import Any

from torch import Tensor

from ...attention import Problem, sum_leading
from .launches import plan_backward, plan_forward


def _tensors(problem: Problem, out: Tensor, stats: Tensor, softmax_out: Tensor) -> dict[str, Any]:
    """By the names under which launches take them."""
    return {
        "q": problem.q,
        "k": problem.k,
        "v": problem.v,
        "mask": problem.mask,
        "boost": problem.boost,
        "segments": problem.segments,
        "dropout_seed": problem.seed,
        "out": out,
        "stats": stats,
        "softmax_out": softmax_out,
    }


def forward(problem: Problem, out: Tensor, stats: Tensor, softmax_out: Tensor) -> None:
    """Fills `out` and `stats`, and `softmax_out` where the backward pass will need it."""
    tensors = _tensors(problem, out, stats, softmax_out)
    for launch in plan_forward(problem, out, softmax_out):
        launch(**tensors, bias=problem.bias, boost_table=problem.boost_table)


def backward(
    problem: Problem,
    out: Tensor,
    stats: Tensor,
    softmax_out: Tensor,
    grad: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    terms: list[str],
) -> dict[str, Tensor]:
    """Fills those of `dq`, `dk` and `dv` that are given, and returns the gradients of `terms`."""
    plan = plan_backward(problem, out, softmax_out, grad, (dq, dk, dv), terms)
    tensors = _tensors(problem, out, stats, softmax_out)
    tensors.update(grads_out=grad, grads_q=dq, grads_k=dk, grads_v=dv)
    if plan.row_sums_size:
        tensors["grads_row_sums"] = stats.new_empty(plan.row_sums_size)
    for name, table in plan.tables.items():
        tensors[f"grads_{name}"] = stats.new_empty(table.sums_size)
    for launch in plan.tokens:
        launch(**tensors)
    found = {}
    for name, table in plan.tables.items():
        if table.near is not None:
            table.near(**tensors)
        found[name] = stats.new_empty(getattr(problem, name).shape)
        table.total(sums=tensors[f"grads_{name}"], out=found[name])
    for name, dense in plan.dense.items():
        copies = stats.new_empty(dense.copies, *getattr(problem, name).shape)
        dense.launch(**tensors, grads_term=copies)
        found[name] = sum_leading(copies)
    return found
