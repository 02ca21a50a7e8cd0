"""The encoder layer on kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.encoder import MAX_NORM_SIZE, activation_dropout, dropout_add_norm
from ..reference.biases import Enhance
from .attention import MultiheadAttention
from .parts import Factors, is_stock, project, torch_wins

_SMALL_WITH_MASK = 3 * 2**14  # numbers in the input


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _suits_torchs_kernel(
    src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
) -> bool:
    """It masks slowly, takes any entry but 0 as blocking, and gives NaN if all keys are blocked."""
    if padding is None and is_causal == (mask is not None):
        return True
    only = padding if mask is None else mask if padding is None else None
    if only is None or is_causal or not src.is_cpu or torch.compiler.is_compiling():
        return False
    if src.numel() >= _SMALL_WITH_MASK:
        return False
    blocked = only.bool()
    return (only is blocked or torch.equal(blocked, only.isneginf())) and not blocked.all(-1).any()


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, with its arguments and state dict, on kernels.

    `max_distance` and `enhance` are as for `MultiheadAttention`. A part that you replace or hook
    is called as a module instead of being fused.
    """

    self_attn: MultiheadAttention

    def __init__(
        self, *args: Any, max_distance: int | None = None, enhance: Enhance = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.self_attn.__class__ = MultiheadAttention
        self.self_attn.upgrade(max_distance, enhance)

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden, f = project(self.linear1, x), self.activation
        gelu = f is F.gelu or (is_stock(f, nn.GELU) and f.approximate == "none")  # type: ignore[attr-defined]
        if (gelu or f is F.relu or is_stock(f, nn.ReLU)) and is_stock(self.dropout, nn.Dropout):
            hidden = activation_dropout(hidden, _rate(self.dropout), "gelu" if gelu else "relu")
            return project(self.linear2, hidden)
        return project(self.linear2, self.dropout(f(hidden)))

    def _add(self, x: Tensor, update: Tensor, dropout: Any, norm: Any) -> Tensor:
        fusable = is_stock(dropout, nn.Dropout)
        if self.norm_first:
            return x + (activation_dropout(update, _rate(dropout)) if fusable else dropout(update))
        if (
            fusable
            and is_stock(norm, nn.LayerNorm)
            and norm.weight is not None
            and x.shape[-1] <= MAX_NORM_SIZE
        ):
            return dropout_add_norm(update, x, norm.weight, norm.bias, _rate(dropout), norm.eps)
        return norm(x + dropout(update))

    def _forward_nested(self, src: Any) -> Tensor:
        """`nn.TransformerEncoder` strips the padding from its input for inference."""
        lengths = [len(sample) for sample in src.unbind()]
        dense = self.self_attn.biases().get("enhance_bias")
        tokens = max(lengths) if dense is None else dense.shape[-1]
        padded = src.to_padded_tensor(0.0, (len(lengths), tokens, src.size(2)))
        padding = (
            torch.arange(tokens, device=src.device)
            >= padded.new_tensor(lengths, dtype=torch.int64)[:, None]
        )
        out = self.forward(padded, src_key_padding_mask=padding)
        return torch.nested.as_nested_tensor([x[:n] for x, n in zip(out, lengths, strict=True)])

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        last: int | None = None,
        group: Any = None,
        factors: Factors | None = None,
    ) -> Tensor:
        """As torch's. With `last`, only that many tokens from the end are computed and returned.

        With a process `group`, `src` is this rank's slice of the time axis. `factors` of `src`
        make its projection cheaper.
        """
        attention, inference = self.self_attn, not (self.training or torch.is_grad_enabled())
        ordinary = not attention.biases() and last is None and group is None
        if src.is_nested:
            return super().forward(src) if ordinary else self._forward_nested(src)
        # torch has an inference kernel, and lighter calls on a CPU; GPUs train on the fused steps.
        if (
            ordinary
            and (inference or src.is_cpu)
            and torch_wins(src, attention.dropout * self.training)
            and (
                not inference
                or _suits_torchs_kernel(src, src_mask, src_key_padding_mask, is_causal)
            )
        ):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        context = queries = self.norm1(src) if self.norm_first else src
        if last is not None:
            dim = 1 if attention.batch_first and src.ndim == 3 else 0
            src, queries = (x.narrow(dim, x.shape[dim] - last, last) for x in (src, context))
        options: Any = {"is_causal": is_causal, "suffix": last is not None, "group": group}
        update, _ = attention(
            queries,
            context,
            context,
            src_key_padding_mask,
            False,
            src_mask,
            **options,
            factors=factors,
        )
        x = self._add(src, update, self.dropout1, self.norm1)
        update = self._feed_forward(self.norm2(x) if self.norm_first else x)
        return self._add(x, update, self.dropout2, self.norm2)
