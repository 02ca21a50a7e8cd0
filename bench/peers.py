"""What else a user could pick, beyond the plain PyTorch that each case brings."""

import importlib.util
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.diagnostics.cases import Case, ema_loop
from tsfast.diagnostics.parity import Function
from tsfast_kernels.cpu import pages

from .shapes import MOST_LOOP_STEPS, Spec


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


def add_peers(spec: Spec, case: Case, compiled: bool) -> list[str]:
    """Returns the peers that are not installed."""
    on_gpu, missing = any(isinstance(x, Tensor) and x.is_cuda for x in case.inputs.values()), []

    def add(name: str, package: str, build: Any, to: dict[str, Function] = case.peers) -> None:
        if importlib.util.find_spec(package) is None:
            missing.append(name)
        else:
            to[name] = build()

    if compiled and spec.family != "ema":
        case.peers |= {
            f"compiled {name}": torch.compile(f, dynamic=False) for name, f in case.peers.items()
        }
    if spec.family == "ema":
        result = case.ours(**case.inputs).detach().requires_grad_(spec.backward)
        # With several scales, the result is larger than the input.
        case.yardsticks["copy"] = lambda **_: (
            _Copy.apply(result) if spec.backward else _copy(result)
        )
        case.others.append(result)
        if spec.args[0][1] <= MOST_LOOP_STEPS:
            case.peers["step loop"] = ema_loop
        if on_gpu:
            add("accelerated-scan", "accelerated_scan", lambda: _accelerated_scan)
            add("HGRN scan", "fla", lambda: _hgrn)
        elif not spec.backward and case.inputs["x"].dtype == torch.float32:
            add("lfilter", "scipy", lambda: _lfilter)
            if spec.args[1] == "fixed":
                add("pandas ewm", "pandas", lambda: _pandas)
    elif (
        spec.family == "attention"
        and on_gpu
        and spec.args[1] in ("relative", "both")
        and not spec.args[2]
    ):
        case.peers["FlexAttention"] = torch.compile(_flex, dynamic=False)
    elif spec.family == "patches":
        add("PatchTST's modules", "transformers", lambda: _patchtst(spec), case.unchecked)
    return missing
