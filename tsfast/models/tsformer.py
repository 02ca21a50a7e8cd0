"""TSFormer, the masked autoencoder of STEP (KDD 2022), and its heads."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed.exchange import borrow, join, length, total
from ..nn import PatchEmbedding, RevIN
from ..nn.parts import project
from ..ops import patch_loss, patchify, sample_mask
from ..reference.layers import centre, wave_positions
from ..reference.patches import first_step
from .configs import Reconstruction, TSFormerConfig, check_sizes
from .parts import Encoder, Forecasting, check_window, token_shares

_OUTPUTS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid}


class Backbone(nn.Module):
    """The embedding and the encoder, which all three models hold under the same names.

    Set `sequence_group` to a process group, and each of its ranks works on a slice of the patches.
    All are given the same whole windows, and all return the whole result.
    """

    sequence_group: Any = None

    def add_backbone(self, lookback: int, options: dict[str, Any]) -> TSFormerConfig:
        self.config = c = TSFormerConfig.of(options)
        self.lookback, self.patches = lookback, c.patches(lookback)
        self.embedding = PatchEmbedding(c.patch_len, c.d_model, self.patches, stride=c.step)
        self.encoder = Encoder(c, c.layers, window=c.window)
        self.norm = RevIN(1, c.norm_eps, affine=False)
        return c

    def encode(self, series: Tensor, keep: Tensor | None = None) -> Tensor:
        """`[B, C, T]` to `[B * C, K, d]`, or to this rank's slice of the K tokens."""
        group = self.sequence_group
        if group is not None:
            keep = torch.arange(self.patches, device=series.device) if keep is None else keep
            keep = keep[..., token_shares(keep.shape[-1], group)[1]]
        return self.encoder(self.embedding(series, keep).flatten(0, 1), group=group)

    def _encode_all(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback, None)
        series = x if self.config.output else self.norm(x)[0]
        return self.encode(series.mT).unflatten(0, (x.shape[0], x.shape[2]))

    def embed(self, x: Tensor) -> Tensor:
        """All tokens of `[B, T, C]`, unmasked and under instance normalisation: `[B, C, N, d]`."""
        tokens, group = self._encode_all(x), self.sequence_group
        return (
            tokens
            if group is None
            else join(tokens, 2, token_shares(self.patches, group)[0], group)
        )


class TSFormer(Backbone):
    """Learns by restoring hidden patches. The options are the fields of `TSFormerConfig`."""

    def __init__(self, lookback: int, patch_len: int = 12, **options: Any) -> None:
        super().__init__()
        c = self.add_backbone(lookback, {"patch_len": patch_len, **options})
        if not 0 < round(c.mask_ratio * self.patches) < self.patches:
            raise ValueError(
                f"mask_ratio must hide some patches and show some; got {c.mask_ratio} of "
                f"{self.patches} patches"
            )
        self.embedding.pos = wave_positions(self.patches, c.d_model)
        self.mask_token = nn.Parameter(0.02 * torch.randn(c.d_model))
        self.decoder = Encoder(c, c.decoder_layers, window=c.window)
        self.hidden = nn.Linear(c.d_model, c.d_model)
        self.output = nn.Linear(c.d_model, patch_len)

    def patch_steps(self, device: torch.device) -> Tensor:
        """The step numbers of each patch, `[N, patch_len]`."""
        c = self.config
        starts = torch.arange(self.patches, device=device) * c.step
        first = first_step(self.lookback, c.patch_len, c.step, "end")
        return first + starts[:, None] + torch.arange(c.patch_len, device=device)

    def scored_steps(self, keep: Tensor, observed: Tensor | None) -> Tensor | None:
        """`[B, C, T]`: observed, and in no visible patch. None if all hidden steps are."""
        scored = None if observed is None else observed.mT
        if self.config.step == self.config.patch_len:
            return scored
        unseen = keep.new_ones(*keep.shape[:2], self.lookback, dtype=torch.bool)
        unseen = unseen.scatter(2, self.patch_steps(keep.device)[keep].flatten(2), False)
        return unseen if scored is None else unseen & scored

    def draw_mask(
        self, x: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        batch, _, channels = x.shape
        c = self.config
        keep, hide = sample_mask(
            batch * channels,
            self.patches,
            c.mask_ratio,
            block=c.mask_block,
            generator=generator,
            device=x.device,
        )
        if self.sequence_group is not None:  # its ranks may have been seeded apart
            for numbers in (keep, hide):
                dist.broadcast(numbers, group=self.sequence_group, group_src=0)
        return keep.unflatten(0, (batch, channels)), hide.unflatten(0, (batch, channels))

    def restore(self, encoded: Tensor, keep: Tensor, hide: Tensor) -> Tensor:
        """The hidden patches, `[B * C, K, patch_len]`. Only their blanks get a position."""
        group = self.sequence_group
        if self.config.window is None and group is None:
            blanks = F.embedding(hide, self.embedding.pos + self.mask_token)
            return self._to_patches(
                self.decoder(torch.cat([encoded, blanks], 1), last=hide.shape[1])
            )
        own = slice(0, self.patches)
        if group is not None:
            shares, own = token_shares(self.patches, group)
            encoded, keep = _visible_in_own_share(encoded, keep, shares, group)
        # Windows and slices are about neighbours, so the tokens go back into the order of time.
        # Those that lie outside this rank's share land in a spare place.
        inside = (keep >= own.start) & (keep < own.stop)
        places = torch.where(inside, keep.long() - own.start, length(own))
        blanks = F.pad(self.embedding.pos[own] + self.mask_token, (0, 0, 0, 1)).to(encoded.dtype)
        blanks = blanks.expand(keep.shape[0], -1, -1)
        tokens = blanks.scatter(1, places[..., None].expand_as(encoded), encoded)[:, :-1]
        patches = self._to_patches(self.decoder(tokens, group=group))
        if group is not None:
            patches = join(patches, 1, shares, group)
        return patches.gather(1, hide.long()[..., None].expand(-1, -1, patches.shape[2]))

    def _to_patches(self, tokens: Tensor) -> Tensor:
        return project(self.output, F.gelu(project(self.hidden, tokens)))

    def forward(
        self, x: Tensor, mask: tuple[Tensor, Tensor] | None = None, observed: Tensor | None = None
    ) -> Reconstruction:
        """`mask` is `(keep, hide)`, each `[B, C, K]`, and is drawn if not given.

        Steps where `observed` (bool, like `x`) is False are left out of the loss.
        """
        check_window(x, self.lookback, None)
        c, series = self.config, x.mT
        keep, hide = self.draw_mask(x) if mask is None else mask
        grid: Any = {"stride": c.step, "align": "end"}
        if c.window is not None or self.sequence_group is not None:
            keep = keep.sort().values  # neighbouring tokens must be neighbours in time
        inputs = series
        if c.output is None:  # by the visible steps alone, or hidden values would leak
            visible = patchify(series.detach(), c.patch_len, keep=keep, **grid).flatten(2)
            mean, deviation = centre(visible, 2, c.norm_eps)
            inputs = (series - mean) / deviation
        pred = self.restore(self.encode(inputs, keep), keep.flatten(0, 1), hide.flatten(0, 1))
        pred = pred.view(*hide.shape, c.patch_len).to(x.dtype)
        if c.output is None:
            pred = pred * deviation[..., None] + mean[..., None]
        else:
            pred = _OUTPUTS[c.output](pred)
        loss = patch_loss(pred, series, hide, valid=self.scored_steps(keep, observed), **grid)
        patches = patchify(series.detach(), c.patch_len, **grid)
        hidden = torch.zeros_like(patches[..., 0], dtype=torch.bool).scatter(2, hide, True)
        return Reconstruction(
            loss, patches.scatter(2, hide[..., None].expand_as(pred), pred), hidden
        )


def _visible_in_own_share(
    encoded: Tensor, keep: Tensor, shares: list[slice], group: Any
) -> tuple[Tensor, Tensor]:
    """The run of encoded tokens that covers this rank's patches in all series, and their numbers.

    Ranks hold equal numbers of visible patches, so under a random mask only its edges are borrowed.
    """
    bounds = torch.tensor([[0, *(share.stop for share in shares)]], device=keep.device)
    before = torch.searchsorted(keep.long().contiguous(), bounds.repeat(keep.shape[0], 1))
    starts, stops = before.amin(0)[:-1].tolist(), before.amax(0)[1:].tolist()
    needs = [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]
    held = token_shares(keep.shape[1], group)[0]
    return borrow(encoded, 1, held, needs, group), keep[:, needs[dist.get_rank(group)]]


class TSFormerForecaster(Forecasting, Backbone):
    """The encoder, unmasked and under instance normalisation, with a forecast head."""

    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__(lookback, horizon, channels)
        c = self.add_backbone(lookback, options)
        self.convolution = nn.Conv1d(c.d_model, c.d_model, 3, padding=1)
        self.head = nn.Linear(c.d_model * self.patches, horizon)

    def forward(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback, None)
        x, statistics = self.norm(x)
        tokens = self.encode(x.mT)
        if self.sequence_group is None:
            forecast = project(self.head, self.convolution(tokens.mT).flatten(1))
        else:
            forecast = self._head_across_ranks(tokens, self.sequence_group)
        return self.norm.inverse(forecast.view(x.shape[0], x.shape[2], self.horizon).mT, statistics)

    def _head_across_ranks(self, tokens: Tensor, group: Any) -> Tensor:
        """Each rank applies its patches' columns of the head, after borrowing a token a side."""
        shares, own = token_shares(self.patches, group)
        needs = [slice(max(s.start - 1, 0), min(s.stop + 1, self.patches)) for s in shares]
        features = self.convolution(borrow(tokens, 1, shares, needs, group).mT)
        features = features.narrow(2, min(own.start, 1), length(own))
        weight = self.head.weight.unflatten(1, (-1, self.patches))[..., own]
        return total(F.linear(features.flatten(1), weight.flatten(1)), group) + self.head.bias


class TSFormerClassifier(Backbone):
    """The encoder, unmasked, with a head that gives `[B, classes]` logits."""

    def __init__(self, lookback: int, classes: int, **options: Any) -> None:
        super().__init__()
        check_sizes(classes=classes)
        c = self.add_backbone(lookback, options)
        self.head = nn.Sequential(nn.Linear(c.d_model, 64), nn.ReLU(), nn.Linear(64, classes))

    def forward(self, x: Tensor) -> Tensor:
        tokens, group = self._encode_all(x), self.sequence_group
        if group is None:
            return self.head(tokens.mean((1, 2)))
        return self.head(total(tokens.mean(1).sum(1), group) / self.patches)
