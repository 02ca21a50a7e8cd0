"""Our own code with no kernel of ours: the same algebra, on the best that torch has.

The reference back end does most of that. Its dropout mask is a few integer ops, which on a CPU are
several times as fast as torch's own dropout. Two shortcuts are added here.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor

import tsfast
from tsfast import reference
from tsfast.ops.linear import MKL_IS_SLOW
from tsfast.reference.transformer import plain_attention

_formula, _mkl_linear = reference.attention, F.linear
_LEAST_WIDTH, _LEAST_WORK = 48, 2**23  # of a product that repays oneDNN's longer start


def _attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """SDPA where it is fused. On a CPU, dropout or a trainable mask sends it to its own formula."""
    given = {name: x for name, x in options.items() if isinstance(x, Tensor) or x}
    if given.get("scale") == q.shape[-1] ** -0.5:
        del given["scale"]
    fused = {"enhance_bias"} if q.is_cpu else {"enhance_bias", "rel_bias", "dropout_p"}
    if given.keys() <= fused:
        return plain_attention(q, k, v, **given)
    return _formula(q, k, v, **options)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As a convolution of width 1, which torch hands to oneDNN, where `F.linear` calls MKL."""
    outputs, inputs = weight.shape
    large = min(outputs, inputs) >= _LEAST_WIDTH and x.numel() * outputs >= _LEAST_WORK
    if not (MKL_IS_SLOW and x.is_cpu and large):
        return _mkl_linear(x, weight, bias)
    image = x.reshape(1, -1, 1, inputs).permute(0, 3, 1, 2)
    filters = weight.reshape(outputs, 1, 1, inputs).permute(0, 3, 1, 2)
    return F.conv2d(image, filters, bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], outputs)


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    with (
        tsfast.use_backend("reference"),
        mock.patch.object(reference, "attention", _attention),
        mock.patch.object(F, "linear", _linear),
    ):
        yield


def kernels_off(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which may be a model or a compiled one, run without our kernels."""

    def call(*args: Any, **options: Any) -> Any:
        with _switched_off():
            return function(*args, **options)

    return call
