"""The member that comes trained, on generated series alone. `tools/zero_shot` makes its weights.

Stored runs hold the weights, so the tokens and the network must stay as they are.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from tsfast_kernels.integers import ceil_div

from ..cleaning import Cleaned
from ..cycles import mean_of, repeats_seen, season_changes, tile
from ..members import Member, View, repeat_season
from ..seasons import Seasons
from .layout import Layout
from .network import Network
from .tokens import tokens_of
from .tracks import track

WEIGHTS = Path(__file__).with_name("weights.safetensors")
_EXACT = 0.01  # of a window's size: a season that changes less than this repeats all but exactly


class ZeroShot(Member):
    def __init__(self, lookback: int, horizon: int, seasons: Seasons) -> None:
        super().__init__(lookback, horizon, seasons)
        self.layout, self.network = Layout.of(seasons), Network()
        self.network.load_state_dict(load_file(WEIGHTS), assign=True)
        self.network.float().requires_grad_(False)

    def read(self, window: Cleaned) -> Tensor:
        """Past the steps that it was trained to reach, its last cycle repeats."""
        layout, values = self.layout, window.values
        steps = min(self.horizon, layout.reach)
        skips = torch.arange(ceil_div(steps, layout.patch), device=values.device)
        skips = skips.expand(values.shape[0], -1)
        tracks = track(values, window.observed, layout)
        tokens, plain = tokens_of(tracks, window.root.floor, layout, torch.zeros_like(skips), skips)
        forecast = plain.forecast + plain.unit * self.network(tokens)
        forecast = forecast[..., : layout.patch].flatten(1)[:, :steps]
        if steps == self.horizon:
            return forecast
        last_cycle = forecast[:, -self.seasons.longest :]
        return torch.cat([forecast, tile(last_cycle, 0, self.horizon - steps)], 1)

    def forward(self, view: View) -> Tensor:
        """It has seen no series of one season, and none that repeats exactly.

        For those, the seasonal repeat stands in.
        """
        window, season = view.window, self.seasons.season
        values, observed = window.values, window.observed
        change = mean_of(*season_changes(values, observed, season))
        trust = repeats_seen(observed, season) * (change / (_EXACT * window.size)).clamp(max=1)
        repeated = repeat_season(values, observed, season, self.horizon)
        return repeated + trust * (self.read(window) - repeated)
