"""What else a user could pick, beyond the plain PyTorch that each case brings."""

import importlib.util
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.diagnostics.cases import Case, ema_loop
from tsfast.diagnostics.parity import Function, as_tuple
from tsfast_kernels.cpu import pages

from .kernels_off import kernels_off
from .rows import KERNELS_OFF
from .shapes import SCANS, Spec

_MOST_LOOP_STEPS = 8192


def compile_peer(function: Function, device: str) -> Function:
    """On a CPU, torch's own random numbers are faster than Inductor's, and equal eager mode's."""
    return torch.compile(function, dynamic=False, options={"fallback_random": device == "cpu"})


def _lfilter(x: Tensor, alpha: Any, dim: int) -> Tensor:
    from scipy.signal import lfilter

    def one(data: np.ndarray, rate: np.float32) -> np.ndarray:
        start = (1 - rate) * data.take([0], dim)
        return lfilter(np.array([rate]), np.array([1, rate - 1], np.float32), data, dim, start)[0]

    rates = np.unique(np.asarray(alpha, np.float32))
    results = [one(x.numpy(), rate) for rate in rates]
    return torch.from_numpy(results[0] if len(rates) == 1 else np.concatenate(results, -1))


def _pandas(x: Tensor, alpha: float, dim: int) -> Tensor:
    import pandas as pd

    series = x.movedim(dim, 0)
    smooth = pd.DataFrame(series.flatten(1).numpy()).ewm(alpha=alpha, adjust=False).mean()
    return torch.tensor(smooth.to_numpy(np.float32)).view(series.shape).movedim(0, dim)


def _gates_and_inputs(x: Tensor, alpha: Any) -> tuple[Tensor, Tensor]:
    """For general scans, `[B, T, C]`."""
    inputs = alpha * x
    inputs[:, 0] = x[:, 0]
    gates = (1 - torch.as_tensor(alpha, device=x.device)).to(x.dtype).expand_as(inputs)
    return gates.reshape(*x.shape[:2], -1), inputs.reshape(*x.shape[:2], -1)


def _accelerated_scan(x: Tensor, alpha: Any, dim: int) -> Tensor:
    from accelerated_scan.scalar import scan

    gates, inputs = (t.mT.contiguous() for t in _gates_and_inputs(x, alpha))
    return scan(gates, inputs).mT.reshape(*x.shape[:-1], -1)


def _hgrn(x: Tensor, alpha: Any, dim: int) -> Tensor:
    from fla.ops.hgrn import chunk_hgrn

    gates, inputs = _gates_and_inputs(x, alpha)
    return chunk_hgrn(inputs, gates.log())[0].reshape(*x.shape[:-1], -1)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rel_bias: Tensor,
    dropout_p: float,
    enhance_bias: Tensor | None = None,
) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    radius, size = rel_bias.shape[1] // 2, q.shape[3]

    def with_bias(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + rel_bias[h, (i - j).clamp(-radius, radius) + radius]

    out: Any = flex_attention(q, k, v, with_bias, scale=size**-0.5)
    if enhance_bias is None:
        return out
    boost = F.softplus(enhance_bias)
    return (out + boost.to(v.dtype) @ v) / (1 + boost.sum(-1, keepdim=True)).to(v.dtype)


def _patchtst(spec: Spec) -> Function:
    """Their modules unfold, mask and embed all patches, and score all under the mask."""
    from transformers import PatchTSTConfig
    from transformers.models.patchtst import modeling_patchtst as theirs

    _, steps, length, stride, _ = spec.args
    options: Any = {
        "context_length": steps,
        "patch_length": length,
        "patch_stride": stride,
        "random_mask_ratio": 0.75,
    }
    patchify, masking = (
        part(PatchTSTConfig(**options))
        for part in (theirs.PatchTSTPatchify, theirs.PatchTSTMasking)
    )

    def run(
        x: Tensor, weight: Tensor, bias: Tensor, pos: Tensor, pred: Tensor
    ) -> tuple[Tensor, Tensor]:
        patches = patchify(x[..., None])
        masked, _ = masking(patches)
        return F.linear(masked, weight, bias) + pos, F.l1_loss(pred, patches[:, 0, : pred.shape[1]])

    return run


def _copy(x: Tensor) -> Tensor:
    """Into memory that is as cheap to touch as our results are."""
    result = torch.empty_like(x)
    if x.is_cpu and x.nbytes >= pages.LARGE:
        pages.prefer_huge_pages(result)
    return result.copy_(x)


class _Copy(torch.autograd.Function):
    """One copy in each pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _copy(grad)


def _add_copy(spec: Spec, case: Case) -> None:
    # With several scales, the result is larger than the input.
    result = as_tuple(case.ours(**case.inputs))[0].detach().requires_grad_(spec.backward)
    case.yardsticks["copy"] = lambda **_: _Copy.apply(result) if spec.backward else _copy(result)
    case.others.append(result)


def _add_compiled(spec: Spec, case: Case, device: str) -> None:
    for name, peer in list(case.peers.items()):
        # With a trainable mask, SDPA on a CPU is the formula, and compiles to the same code.
        same = name == "split SDPA" and device == "cpu" and "rel_bias" in case.inputs
        if not same:
            case.peers[f"compiled {name}"] = compile_peer(peer, device)


def add_peers(spec: Spec, case: Case, compiled: bool) -> list[str]:
    """Returns the peers that are not installed."""
    inputs, missing = case.inputs, []
    device = next(x.device.type for x in inputs.values() if isinstance(x, Tensor))

    def add(name: str, package: str, build: Any, to: dict[str, Function] = case.peers) -> None:
        if importlib.util.find_spec(package) is None:
            missing.append(name)
        else:
            to[name] = build()

    # Without dropout, an op with its kernels off is one of the plain peers.
    if inputs.get("dropout_p") or spec.family in ("gated", "encoder"):
        case.peers[KERNELS_OFF] = case.ours
    if compiled and spec.family not in SCANS:
        _add_compiled(spec, case, device)
    case.peers.update(
        {name: kernels_off(peer) for name, peer in case.peers.items() if KERNELS_OFF in name}
    )
    if spec.family in (*SCANS, "moving_average"):
        _add_copy(spec, case)
    if spec.family == "ema":
        if spec.args[0][1] <= _MOST_LOOP_STEPS:
            case.peers["step loop"] = ema_loop
        if device == "cuda":
            add("accelerated-scan", "accelerated_scan", lambda: _accelerated_scan)
            add("HGRN scan", "fla", lambda: _hgrn)
        elif not spec.backward and inputs["x"].dtype == torch.float32:
            add("lfilter", "scipy", lambda: _lfilter)
            if spec.args[1] == "fixed":
                add("pandas ewm", "pandas", lambda: _pandas)
    elif device == "cuda" and "rel_bias" in inputs:
        if not inputs["dropout_p"] and "enhance_rel_bias" not in inputs:
            case.peers["FlexAttention"] = torch.compile(_flex, dynamic=False)
    elif spec.family == "patches":
        add("PatchTST's modules", "transformers", lambda: _patchtst(spec), case.unchecked)
    return missing
