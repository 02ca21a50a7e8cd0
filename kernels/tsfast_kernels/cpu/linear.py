"""Matrix products through oneDNN, by the op that torch's own compiler emits for it."""

import torch
from torch import Tensor


def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # It has no fast path for a weight with gaps, and takes a bias as contiguous.
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    weight, bias = (
        weight if dense else weight.contiguous(),
        bias if bias is None else bias.contiguous(),
    )
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def backward(x: Tensor, weight: Tensor, grad: Tensor, wanted: list[str]) -> dict[str, Tensor]:
    found, rows = {}, grad.reshape(-1, grad.shape[-1])
    if "x" in wanted:
        found["x"] = forward(grad, weight.T, None)
    if "weight" in wanted:
        found["weight"] = forward(rows.T, x.reshape(-1, x.shape[-1]).T, None)
    if "bias" in wanted:
        found["bias"] = rows.sum(0)
    return found
