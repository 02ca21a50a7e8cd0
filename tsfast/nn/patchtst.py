"""The parts of Hugging Face's PatchTST on kernels. `convert` imports this when it meets one."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.patchtst import modeling_patchtst as theirs

from .. import ops
from ..ops.attention import Options, attend
from .biases import LearnedBiases
from .parts import project


class Attention(LearnedBiases, theirs.PatchTSTAttention):
    dropout: float
    is_causal: bool

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        output_attentions: bool | None = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        context = hidden_states if key_value_states is None else key_value_states
        inputs = (self.q_proj, hidden_states), (self.k_proj, context), (self.v_proj, context)
        q, k, v = (
            project(layer, x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for layer, x in inputs
        )
        dropout_p, weighted = self.dropout if self.training else 0.0, bool(output_attentions)
        options = Options(attention_mask, dropout_p, self.is_causal, self.scaling, **self.biases())
        out, weights = attend(q, k, v, options, weighted)
        return project(self.out_proj, out.transpose(1, 2).flatten(2)), weights


class Patchify(theirs.PatchTSTPatchify):
    def forward(self, past_values: Tensor) -> Tensor:
        if past_values.shape[-2] != self.sequence_length:
            got = list(past_values.shape)
            raise ValueError(f"past_values must have {self.sequence_length} steps; got shape {got}")
        return ops.patchify(past_values.mT, self.patch_length, self.patch_stride, align="end")


class Masking(theirs.PatchTSTMasking):
    def forward(self, patch_input: Tensor) -> tuple[Tensor, Tensor]:
        """Draws as the original does, so that a seed gives the same mask."""
        batch, channels, patches, length = patch_input.shape
        if self.mask_type != "random" or self.unmasked_channel_indices is not None:
            return super().forward(patch_input)
        rows = (batch, 1 if self.channel_consistent_masking else channels, patches)
        hidden = patches - int(patches * (1 - self.random_mask_ratio))
        hide = torch.rand(rows, device=patch_input.device).topk(hidden, sorted=False).indices
        mask = patch_input.new_zeros(batch, channels, patches, dtype=torch.bool)
        masked = ops.patchify(patch_input.flatten(2), length, hide=hide, fill=self.mask_value)
        return masked, mask.scatter_(2, hide.expand(batch, channels, -1), True)


REPLACEMENTS = {ours.__bases__[-1]: ours for ours in (Attention, Patchify, Masking)}
