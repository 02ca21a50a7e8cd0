"""TSFormer and its heads in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.configs import Reconstruction, TSFormerConfig
from ..layers import PatchEmbedding, wave_positions
from ..masks import sample_mask
from .parts import encoder, mean_of, statistics


def _pick(rows: Tensor, numbers: Tensor) -> Tensor:
    return rows.gather(1, numbers[..., None].expand(-1, -1, rows.shape[2]))


class _Backbone(nn.Module):
    def __init__(self, lookback: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.config = c = TSFormerConfig.of(options)
        self.lookback, self.patches = lookback, c.patches(lookback)
        self.embedding = PatchEmbedding(c.patch_len, c.d_model, self.patches)  # for its parameters
        self.encoder = encoder(c, c.layers, window=c.window)

    def _cut(self, x: Tensor) -> Tensor:
        """`[B, T, C]` to `[B * C, N, patch_len]`. The last patch ends at the last step."""
        size, step = self.config.patch_len, self.config.step
        return x[:, (x.shape[1] - size) % step :].mT.flatten(0, 1).unfold(1, size, step)

    def _encode(self, x: Tensor) -> Tensor:
        return self.encoder(self.embedding.projection(self._cut(x)) + self.embedding.pos)

    def embed(self, x: Tensor) -> Tensor:
        if self.config.output is None:
            mean, deviation = statistics(x, 1, self.config.norm_eps)
            x = (x - mean) / deviation
        return self._encode(x).unflatten(0, (x.shape[0], x.shape[2]))


class TSFormer(_Backbone):
    def __init__(self, lookback: int, patch_len: int = 12, **options: Any) -> None:
        super().__init__(lookback, {"patch_len": patch_len, **options})
        c = self.config
        self.embedding.pos = wave_positions(self.patches, c.d_model)
        self.mask_token = nn.Parameter(0.02 * torch.randn(c.d_model))
        self.decoder = encoder(c, c.decoder_layers, window=c.window)
        self.hidden = nn.Linear(c.d_model, c.d_model)
        self.output = nn.Linear(c.d_model, patch_len)

    def _predict(self, visible: Tensor, keep: Tensor, hide: Tensor) -> Tensor:
        pos = self.embedding.pos
        encoded = self.encoder(self.embedding.projection(visible) + F.embedding(keep, pos))
        tokens = torch.cat([encoded, F.embedding(hide, pos + self.mask_token)], 1)
        if self.config.window is None:
            decoded = self.decoder(tokens, last=hide.shape[1])
        else:
            in_time = _pick(tokens, torch.cat([keep, hide], 1).argsort(1))
            decoded = _pick(self.decoder(in_time), hide)
        return self.output(F.gelu(self.hidden(decoded))).to(visible.dtype)

    def _scored(
        self, x: Tensor, keep: Tensor, hide: Tensor, observed: Tensor | None
    ) -> Tensor | None:
        """The steps of the hidden patches that were observed, and lie in no visible patch."""
        scored = None if observed is None else _pick(self._cut(observed), hide)
        if self.config.step == self.config.patch_len:
            return scored
        steps = self._cut(torch.arange(x.shape[1], device=x.device)[None, :, None])[0]
        seen = torch.zeros(len(keep), x.shape[1], dtype=torch.bool, device=x.device)
        seen = seen.scatter(1, steps[keep].flatten(1), True)
        unseen = ~seen.gather(1, steps[hide].flatten(1)).view(*hide.shape, -1)
        return unseen if scored is None else unseen & scored

    def forward(
        self, x: Tensor, mask: tuple[Tensor, Tensor] | None = None, observed: Tensor | None = None
    ) -> Reconstruction:
        c, patches, series = self.config, self._cut(x), (x.shape[0], x.shape[2])
        if mask is None:
            rows = patches.shape[0]
            mask = sample_mask(
                rows, self.patches, c.mask_ratio, block=c.mask_block, device=x.device
            )
        keep, hide = (numbers.flatten(0, -2).long() for numbers in mask)
        keep = keep if c.window is None else keep.sort().values
        visible = _pick(patches, keep)
        if c.output is None:
            mean, deviation = (s[..., None] for s in statistics(visible.flatten(1), 1, c.norm_eps))
            pred = self._predict((visible - mean) / deviation, keep, hide) * deviation + mean
        else:
            pred = getattr(torch, c.output)(self._predict(visible, keep, hide))
        errors = (pred - _pick(patches, hide)).abs()
        loss = mean_of(errors, self._scored(x, keep, hide, observed))
        restored = patches.detach().scatter(1, hide[..., None].expand_as(pred), pred)
        hidden = torch.zeros_like(patches[..., 0], dtype=torch.bool).scatter(1, hide, True)
        return Reconstruction(loss, restored.unflatten(0, series), hidden.unflatten(0, series))


class TSFormerForecaster(_Backbone):
    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__(lookback, options)
        self.horizon, self.channels, size = horizon, channels, self.config.d_model
        self.convolution = nn.Conv1d(size, size, 3, padding=1)
        self.head = nn.Linear(size * self.patches, horizon)

    def forward(self, x: Tensor) -> Tensor:
        mean, deviation = statistics(x, 1, self.config.norm_eps)
        features = self.convolution(self._encode((x - mean) / deviation).mT).flatten(1)
        return self.head(features).view(x.shape[0], -1, self.horizon).mT * deviation + mean

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        return mean_of((forecast - target).square(), observed)


class TSFormerClassifier(_Backbone):
    def __init__(self, lookback: int, classes: int, **options: Any) -> None:
        super().__init__(lookback, options)
        size = self.config.d_model
        self.head = nn.Sequential(nn.Linear(size, 64), nn.ReLU(), nn.Linear(64, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x).mean((1, 2)))
