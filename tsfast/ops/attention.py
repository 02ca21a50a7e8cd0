"""Fused attention."""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast_kernels.attention import TERMS, Problem, empty_saved

from .. import reference
from ..reference.attention import allowed_keys, without_unseen
from ..reference.dropout import draw_seed
from ..reference.encoder import dropped
from . import checks, compat
from .attention_options import Options, check_heads, check_options
from .bridge import KernelOp, Tensors, autocast_dtype, narrow, widen
from .encoder import activation_dropout
from .routing import backend_for, is_forced, is_small, torch_wins

MAX_HEAD_SIZE = 256
_LEAST = 2**13  # numbers in the keys below which, on a CPU, torch's op is done first
_LOWEST = torch.finfo(torch.float32).min


class _Args(NamedTuple):
    """`Problem`, except that without `k` and `v`, `q` holds all three: `[B, N, 3, H, D]`."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    mask: Tensor | None
    boost: Tensor | None
    bias: Tensor | None
    boost_table: Tensor | None
    seed: Tensor | None
    segments: Tensor | None
    scale: float
    dropout_p: float
    causal: bool
    q_offset: int
    window: int
    blocked_at: float

    def problem(self) -> Problem:
        return Problem._make(self if self.k is not None else (*_unpack(self.q), *self[3:]))


def _unpack(qkv: Tensor) -> tuple[Tensor, ...]:
    return qkv.permute(2, 0, 3, 1, 4).unbind()


def _empty_heads(like: Tensor, size: int) -> Tensor:
    """`[B, H, N, size]`, with heads inside tokens in memory if `like` has them so."""
    batch, heads, tokens, _ = like.shape
    if like.stride(1) < like.stride(2):
        strides = (tokens * heads * size, size, heads * size, 1)
        return like.new_empty_strided((batch, heads, tokens, size), strides)
    return like.new_empty(batch, heads, tokens, size)


class _Attention(KernelOp[_Args]):
    family = "attention"

    def allocate(self, args: _Args, backend: str) -> Tensors:
        problem = args.problem()
        out = _empty_heads(problem.q, problem.v.shape[3])
        return out, *empty_saved(problem, out, on_gpu=backend == "triton")

    def forward(self, kernels: ModuleType, args: _Args, outputs: Tensors) -> None:
        kernels.forward(args.problem(), *outputs)

    def formula(self, args: _Args) -> Tensors:
        a = args.problem()
        options = Options(
            a.mask,
            is_causal=a.causal,
            scale=a.scale,
            rel_bias=a.bias,
            enhance_bias=_bias_of(a.boost),
            enhance_rel_bias=_bias_of(a.boost_table),
            q_offset=a.q_offset,
            window=None if a.window < 0 else a.window,
            segments=None if a.segments is None else a.segments[:, 0],
        )
        if a.mask is not None and a.mask.is_floating_point():
            blocked = a.mask.masked_fill(a.mask <= a.blocked_at, -torch.inf)
            options = options._replace(attn_mask=blocked)
        weights = dropped(_weights(a.q, a.k, options), a.dropout_p, a.seed)
        return (weights @ without_unseen(a.v, _allowed(a.q, a.k, options)),)

    def is_empty(self, args: _Args, out: Tensor) -> bool:
        return out.numel() == 0 or (args.k is not None and args.k.numel() == 0)

    def unread(self, args: _Args, backend: str, wanted: list[str]) -> tuple[str, ...]:
        return () if backend == "triton" else ("out",)

    def backward(
        self, kernels: ModuleType, args: _Args, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        problem = args.problem()
        if args.k is None and "q" in wanted:
            found = {"q": args.q.new_empty(args.q.shape)}
            targets: tuple[Tensor | None, ...] = _unpack(found["q"])
        else:
            inputs = zip("qkv", problem[:3], strict=True)
            found = {name: _empty_heads(x, x.shape[3]) for name, x in inputs if name in wanted}
            targets = tuple(map(found.get, "qkv"))
        terms = [name for name in wanted if name in TERMS]
        return found | kernels.backward(problem, *outputs, grads[0], *targets, terms)


_attention = _Attention("attention", _Args)


def _boost(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else F.softplus(narrow(bias, torch.float32))


def _bias_of(boost: Tensor | None) -> Tensor | None:
    """The inverse of `_boost`. The floor keeps its second derivative finite."""
    if boost is None:
        return None
    boost = boost.clamp(min=1e-15)
    return boost + torch.log(-torch.expm1(-boost))


def _allowed(q: Tensor, k: Tensor, o: Options) -> Tensor | None:
    return allowed_keys(q, k, o.attn_mask, o.is_causal, o.q_offset, o.window, o.segments)


def _weights(q: Tensor, k: Tensor, options: Options) -> Tensor:
    keywords = options._asdict()
    del keywords["dropout_p"]
    return reference.attention_weights(q, k, **keywords)


def _backend(q: Tensor, k: Tensor | None, v: Tensor | None, o: Options) -> str:
    size = q.shape[-1] if v is None else max(q.shape[-1], v.shape[-1])
    beyond = None
    if size > MAX_HEAD_SIZE:
        beyond = f"takes q and v of a head size of at most {MAX_HEAD_SIZE}; got {size}"
    terms = o.attn_mask, o.rel_bias, o.enhance_bias, o.enhance_rel_bias
    return backend_for(q, k, v, *terms, beyond=beyond)


def _segment_bounds(segments: Tensor) -> Tensor:
    """`[B or 1, 2, N]`: the first token of each token's segment, and one past its last."""
    numbers = segments.contiguous()
    starts = torch.searchsorted(numbers, numbers, out_int32=True)
    stops = torch.searchsorted(numbers, numbers, out_int32=True, right=True)
    return torch.stack((starts, stops), 1)


def _launch(
    backend: str, q: Tensor, k: Tensor | None, v: Tensor | None, o: Options, seed: Tensor | None
) -> Tensor:
    dtype, mask = autocast_dtype(q), o.attn_mask
    if not q.dtype == dtype == torch.float32 or compat.any_autocast():
        q = widen(backend, narrow(q, dtype))
        k, v = (None if x is None else widen(backend, narrow(x, dtype)) for x in (k, v))
    if mask is not None and mask.dtype == torch.float64:
        mask = mask.float()  # its finfo.min becomes -inf
    additive = mask is not None and mask.is_floating_point()
    args = _Args(
        q,
        k,
        v,
        widen(backend, mask),
        _boost(o.enhance_bias),
        None if o.rel_bias is None else narrow(o.rel_bias, torch.float32),
        _boost(o.enhance_rel_bias),
        seed,
        None if o.segments is None else _segment_bounds(o.segments),
        scale=float(q.shape[-1] ** -0.5 if o.scale is None else o.scale),
        dropout_p=float(o.dropout_p),
        causal=o.is_causal,
        q_offset=checks.plain_int(o.q_offset),
        window=-1 if o.window is None else checks.plain_int(o.window),
        blocked_at=torch.finfo(mask.dtype).min if additive and mask is not None else _LOWEST,
    )
    return narrow(_attention(backend, args)[0], dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    rel_bias: Tensor | None = None,
    enhance_bias: Tensor | None = None,
    enhance_rel_bias: Tensor | None = None,
    q_offset: int = 0,
    window: int | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    """`F.scaled_dot_product_attention` with learned biases, in memory linear in the length.

    Args:
        q, k, v: `[B, H, Nq, D]`, `[B, H, Nk, D]` and `[B, H, Nk, Dv]`, with any strides.
        attn_mask: broadcasts to `[B, H, Nq, Nk]`. False, -inf and `finfo.min` block a key;
            other floats are added to the scores. A query with no allowed key gives zeros.
        is_causal: blocks the keys `j > i + q_offset`; it combines with `attn_mask`.
        rel_bias: `[H or 1, 2R + 1]`, added to the scores at `clamp(i + q_offset - j, -R, R) + R`.
        enhance_bias: broadcasts to `[H, Nq, Nk]`. Its softplus is added after the softmax, and
            each row is then scaled to sum to 1.
        enhance_rel_bias: the same, as a table like `rel_bias`.
        q_offset: the position of the first query among the keys.
        window: allows only the keys with `|i + q_offset - j| <= window`.
        segments: integers `[B or 1, N]` that do not decrease along N, for self-attention. A query
            sees only the keys with its own number.

    Returns:
        `[B, H, Nq, Dv]`.
    """
    options = Options(
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        rel_bias,
        enhance_bias,
        enhance_rel_bias,
        q_offset,
        window,
        segments,
    )
    check_heads(q, k, v)
    check_options(q, k, options)
    return _run(q, k, v, options)


def _run(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    backend = _backend(q, k, v, options)
    if backend == "reference":
        dtype = autocast_dtype(q)
        return reference.attention(q.to(dtype), k.to(dtype), v.to(dtype), **options._asdict())
    return _launch(backend, q, k, v, options, draw_seed(options.dropout_p, q.device))


def _suits_sdpa(k: Tensor, o: Options) -> bool:
    extras = o.rel_bias, o.enhance_bias, o.enhance_rel_bias, o.window, o.segments
    if any(extra is not None for extra in extras):
        return False
    if o.is_causal and (o.attn_mask is not None or o.q_offset != 0):
        return False
    if k.shape[-1] > MAX_HEAD_SIZE:
        return not (is_forced() or compat.is_transforming())
    tiny = not (o.dropout_p or compat.is_transforming()) and is_small(k, _LEAST)
    return tiny or torch_wins(k, o.dropout_p)


def _add_second_derivative(out: Tensor, heads: Tensors, options: Options) -> None:
    """The CPU's fused SDPA has none, but the kernel that it stands in for on tiny inputs has."""

    def by_formula(found: tuple[Tensor | None, ...], grads: Tensors) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return found
        q, k, v = aliases = [x.view_as(x) for x in heads]
        wanted = [x for x, grad in zip(aliases, found, strict=True) if grad is not None]
        again = _weights(q, k, options) @ v
        exact = iter(torch.autograd.grad(again, wanted, grads[0], create_graph=True))
        return tuple(grad if grad is None else next(exact) for grad in found)

    if out.grad_fn is not None and "FlashAttentionForCpu" in out.grad_fn.name():
        out.grad_fn.register_hook(by_formula)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, o: Options) -> Tensor:
    mask = o.attn_mask
    if mask is not None:
        mask = allowed = torch.atleast_2d(mask)
        if mask.is_floating_point():
            allowed = ~(mask <= torch.finfo(mask.dtype).min)
            mask = torch.where(allowed, mask, -torch.inf).to(q.dtype)
        k, v = without_unseen(k, allowed), without_unseen(v, allowed)
    out = F.scaled_dot_product_attention(q, k, v, mask, o.dropout_p, o.is_causal, scale=o.scale)
    if out.dtype == torch.float32 and not torch.compiler.is_compiling() and is_small(k, _LEAST):
        _add_second_derivative(out, (q, k, v), o)
    return out


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, need_weights: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`attention` for layers: by torch's op where that wins, and with the weights after dropout."""
    check_heads(q, k, v)
    check_options(q, k, options)
    if not need_weights:
        run = _sdpa if _suits_sdpa(k, options) else _run
        return run(q, k, v, options), None
    weights, p = _weights(q, k, options), options.dropout_p
    if not is_forced():
        weights = activation_dropout(weights, p)
        return weights @ without_unseen(v, _allowed(q, k, options)), weights
    backend, seed = _backend(q, k, v, options), draw_seed(p, q.device)
    weights = dropped(weights, p, seed)
    if backend == "reference":
        return weights @ without_unseen(v, _allowed(q, k, options)), weights
    return _launch(backend, q, k, v, options, seed), weights


def packed_attention(qkv: Tensor, options: Options) -> Tensor:
    """Self-attention on `[B, N, 3, H, D]`. The kernels write its gradient in one piece."""
    heads = qkv.detach().select(2, 0).transpose(1, 2)
    if _suits_sdpa(heads, options):
        check_options(heads, heads, options)
        q, k, v = _unpack(qkv)
        return _sdpa(q, k, v, options)
    backend = _backend(qkv, None, None, options)
    if backend == "reference":
        q, k, v = _unpack(qkv)
        return attend(q, k, v, options)[0]
    check_options(heads, heads, options)
    return _launch(backend, qkv, None, None, options, draw_seed(options.dropout_p, qkv.device))


def attention_weights(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    rel_bias: Tensor | None = None,
    enhance_bias: Tensor | None = None,
    enhance_rel_bias: Tensor | None = None,
    q_offset: int = 0,
    window: int | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    """The weights `[B, H, Nq, Nk]` that `attention` gives the values, before dropout.

    They are for inspection, and come from the reference formula on every back end.
    """
    options = Options(
        attn_mask,
        0.0,
        is_causal,
        scale,
        rel_bias,
        enhance_bias,
        enhance_rel_bias,
        q_offset,
        window,
        segments,
    )
    check_heads(q, k, k)
    check_options(q, k, options)
    return _weights(q, k, options)
