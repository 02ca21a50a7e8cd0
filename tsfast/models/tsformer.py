"""TSFormer, the masked autoencoder of STEP (KDD 2022), and its heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import PatchEmbedding, RevIN
from ..nn.parts import project
from ..ops import patch_loss, patchify, sample_mask
from ..reference.layers import centre, wave_positions
from ..reference.patches import first_step
from .configs import Reconstruction, TSFormerConfig, check_sizes
from .parts import Encoder, Forecasting, check_window

_OUTPUTS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid}


class Backbone(nn.Module):
    """The embedding and the encoder, which all three models hold under the same names."""

    def add_backbone(self, lookback: int, options: dict[str, Any]) -> TSFormerConfig:
        self.config = c = TSFormerConfig.of(options)
        self.lookback, self.patches = lookback, c.patches(lookback)
        self.embedding = PatchEmbedding(c.patch_len, c.d_model, self.patches, stride=c.step)
        self.encoder = Encoder(c, c.layers, window=c.window)
        self.norm = RevIN(1, c.norm_eps, affine=False)
        return c

    def encode(self, series: Tensor, keep: Tensor | None = None) -> Tensor:
        """`[B, C, T]` to `[B * C, K, d]`."""
        return self.encoder(self.embedding(series, keep).flatten(0, 1))

    def embed(self, x: Tensor) -> Tensor:
        """All tokens of `[B, T, C]`, unmasked and under instance normalisation: `[B, C, N, d]`."""
        check_window(x, self.lookback, None)
        series = x if self.config.output else self.norm(x)[0]
        return self.encode(series.mT).unflatten(0, (x.shape[0], x.shape[2]))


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
        return keep.unflatten(0, (batch, channels)), hide.unflatten(0, (batch, channels))

    def decode(self, encoded: Tensor, keep: Tensor, hide: Tensor) -> Tensor:
        """The tokens of the hidden patches. Only their blanks get a position."""
        blanks = F.embedding(hide, self.embedding.pos + self.mask_token)
        tokens = torch.cat([encoded, blanks], 1)
        if self.config.window is None:
            return self.decoder(tokens, last=hide.shape[1])
        # A window is about neighbours, so the tokens go back into the order of time.
        places = torch.cat([keep, hide], 1).long()[..., None].expand_as(tokens)
        decoded = self.decoder(torch.zeros_like(tokens).scatter(1, places, tokens))
        return decoded.gather(1, places[:, keep.shape[1] :])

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
        inputs = series
        if c.output is None:  # by the visible steps alone, or hidden values would leak
            visible = patchify(series.detach(), c.patch_len, keep=keep, **grid).flatten(2)
            mean, deviation = centre(visible, 2, c.norm_eps)
            inputs = (series - mean) / deviation
        decoded = self.decode(self.encode(inputs, keep), keep.flatten(0, 1), hide.flatten(0, 1))
        pred = project(self.output, F.gelu(project(self.hidden, decoded)))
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
        features = self.convolution(self.encode(x.mT).mT).flatten(1)
        forecast = project(self.head, features).view(x.shape[0], x.shape[2], self.horizon)
        return self.norm.inverse(forecast.mT, statistics)


class TSFormerClassifier(Backbone):
    """The encoder, unmasked, with a head that gives `[B, classes]` logits."""

    def __init__(self, lookback: int, classes: int, **options: Any) -> None:
        super().__init__()
        check_sizes(classes=classes)
        c = self.add_backbone(lookback, options)
        self.head = nn.Sequential(nn.Linear(c.d_model, 64), nn.ReLU(), nn.Linear(64, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x).mean((1, 2)))
