"""Sizes that come from the data: its seasons, its length and the horizon."""

import math
from collections.abc import Mapping

from pydantic import Field

from ..configs import Config, Count, Rate
from ..training.settings import Arguments, Settings
from .blend import CHEAP, MEMBERS, MemberName
from .seasons import Seasons

LEAST_FOR_NETWORK = 1000  # values in the training rows
_TOKENS = 14
_SERIES_A_STEP = 64


class BlendOptions(Config):
    """What a user may fix of a blend; any other option is its network's."""

    members: tuple[MemberName, ...] | None = Field(None, min_length=1)
    season: Count | None = None
    long_season: Count | None = None
    year: Rate | None = Field(None, ge=52)
    refit: bool = True


def blend_lookback(seasons: Seasons, rows: int) -> int:
    """Six of the longest season, or over three years; but not the series' very first rows."""
    cycle = seasons.longest
    wanted = max(120, min(6 * cycle, max(2048, 3 * cycle)), round(3.38 * (seasons.year or 0)))
    least = min(rows, max(3 * cycle, 24))
    return max(seasons.season, min(wanted, max(least, rows - 8)))


def network_lookback(season: int, horizon: int, rows: int) -> int:
    """For a Transformer alone: 96, or two longer seasons, or what a short series leaves."""
    wanted = 96 if season <= 48 else min(2 * season, 1024)
    training = rows - max(horizon, rows // 5) - max(horizon, rows // 10)
    if training - horizon < wanted:
        return max((training - horizon) // 2, 2)
    return wanted


def _network(seasons: Seasons, lookback: int, horizon: int, values: int) -> Arguments:
    cycle = seasons.longest
    steps = min(max(2 * cycle, 2 * horizon, 56), max(cycle, 1024), lookback)
    width = 32 if values < 4000 else 48 if values < 200_000 else 96
    sizes = {
        "d_model": width,
        "heads": 2 if width < 96 else 4,
        "layers": 2,
        "d_ff": 128 if width < 96 else 256,
    }
    patches = {"lookback": steps, "patch_len": max(1, steps // _TOKENS)}
    return sizes | patches | {"dropout": 0.0, "calendar": False}


def blend_arguments(
    name: str,
    options: Mapping[str, object],
    found: Seasons,
    lookback: int | None,
    horizon: int,
    rows: int,
    values: int,
) -> Arguments:
    """`rows` are those of the longest series, and `values` all that are there to train on."""
    own = {key: value for key, value in options.items() if key in BlendOptions.model_fields}
    others = {key: value for key, value in options.items() if key not in own}
    given = BlendOptions.of(own if name == "auto" else options)
    if name != "auto" and given.members is not None:
        raise ValueError(f'members is an option of the model "auto"; this one is {name}')
    seasons = found if given.season in (None, found.season) else Seasons(given.season or 1)
    seasons = seasons._replace(**given.model_dump(include=own.keys() & {"long_season", "year"}))
    if (seasons.long_season or 0) % seasons.season:
        raise ValueError(
            f"long_season must be a multiple of the season, {seasons.season}; "
            f"got {seasons.long_season}"
        )
    if given.season and given.season > max(rows, found.season):
        raise ValueError(f"a season of {given.season} needs as many rows; the data has {rows}")
    lookback = lookback or blend_lookback(seasons, rows)
    if name == "seasonal_repeat" and lookback < seasons.season:
        raise ValueError(f"lookback must hold a season, {seasons.season} steps; got {lookback}")
    if lookback < seasons.season:
        seasons = Seasons(1)
    if lookback <= 2 * (seasons.long_season or 0):
        seasons = seasons._replace(long_season=None)

    members: tuple[str, ...] = (name,)
    if name == "auto":
        enough = values >= LEAST_FOR_NETWORK and rows >= 3 * horizon
        members = tuple(dict.fromkeys(given.members or (MEMBERS if enough else CHEAP)))
    network = _network(seasons, lookback, horizon, values) if name == "auto" else {}
    chosen = {"members": members, "refit": given.refit, "network": network | others}
    return {"lookback": lookback, **seasons._asdict(), **chosen}


def blend_settings(values: int, windows: int, channels: int) -> Settings:
    """For the network: more steps for more `values`, up to about half a minute of one core."""
    batch_size = max(8, _SERIES_A_STEP // channels)
    steps = min(max(values // 12, 300), 2000)
    steps = max(100, min(steps, steps * _SERIES_A_STEP * 2 // (batch_size * channels)))
    per_epoch = epoch_windows(windows, batch_size) // batch_size
    return Settings(
        epochs=math.ceil(steps / per_epoch),
        max_steps=steps,
        patience=4,
        batch_size=batch_size,
        learning_rate=3e-3,
        weight_decay=0.05,
        average=0.5,
    )


def epoch_windows(windows: int, batch_size: int) -> int:
    """An epoch of a short file visits its windows several times, to be worth a validation."""
    return windows * math.ceil(50 * batch_size / windows)
