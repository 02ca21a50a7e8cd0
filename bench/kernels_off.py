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
from tsfast.ops.linear import by_onednn, suits_onednn
from tsfast.reference.transformer import plain_attention

_formula, _stock_linear = reference.attention, F.linear


def _attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """SDPA where it is fused. On a CPU, dropout or a trainable mask sends it to its own formula."""
    given: dict[str, Any] = {name: x for name, x in options.items() if isinstance(x, Tensor) or x}
    if given.get("scale") == q.shape[-1] ** -0.5:
        del given["scale"]
    fused = {"enhance_bias"} if q.is_cpu else {"enhance_bias", "rel_bias", "dropout_p"}
    if given.keys() <= fused:
        return plain_attention(q, k, v, **given)
    return _formula(q, k, v, **options)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN is part of torch, so the peer gets it wherever we take it."""
    product = by_onednn if suits_onednn(x, weight) else _stock_linear
    return product(x, weight, bias)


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
