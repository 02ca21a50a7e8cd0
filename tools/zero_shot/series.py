"""Generated series: a pattern, a moving level and noise, seen as amounts, counts or readings."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tsfast.forecasting.seasons import Seasons

from .dice import Dice, standardised


class Kind(NamedTuple):
    pattern: Callable[[Dice, int], np.ndarray]
    seasons: Seasons
    horizon: int  # the longest
    coarse: bool = False  # steps of a week or more, over which trends matter most


def _pattern(dice: Dice, kind: Kind) -> tuple[np.ndarray, float]:
    """It and its strength, where the noise is about 1."""
    strength = dice.size(0.7, 16)
    if dice.chance(0.18):
        strength = dice.size(0.02, 1) if dice.chance(0.7) else dice.size(10, 60)
    return strength * kind.pattern(dice, kind.seasons.season), strength


def _level(dice: Dice, kind: Kind, cycle: float, shocks: Callable[[], np.ndarray]) -> np.ndarray:
    season, coarse = kind.seasons.season, kind.coarse
    fine = season >= 24
    # Much of what is measured by the day or the hour soon returns to its calendar's pattern.
    unrest = dice.size(0.08, 0.5) if not coarse and dice.chance(0.5) else 1
    level, pace = np.zeros(dice.steps), cycle * (1 if coarse else 5)
    if dice.chance(0.8):
        memory = season * dice.size(max(0.01, 1 / season), 1.5) if fine else dice.size(0.7, 4)
        smoothing = memory * dice.size(0.05, 0.6) * dice.chance(0.55 if fine else 0.15)
        level += dice.size(0.3, 1.8) * dice.wander(memory, smoothing, shocks())
    if dice.chance(0.75):
        memory = cycle * (dice.size(0.5, 6) if coarse else dice.size(0.7, 20))
        smoothing = memory * dice.size(0.02, 0.4) * dice.chance(0.4)
        level += unrest**0.5 * dice.size(0.2, 2.2) * dice.wander(memory, smoothing, shocks())
    if dice.chance(0.75 if coarse else 0.3 if fine else 0.5):
        level += unrest * dice.size(0.15, 3.5) * shocks().cumsum() / math.sqrt(pace)
    if dice.chance(0.8 if coarse else 0.12 if fine else 0.25):
        slope = dice.wander(pace * dice.size(0.7, 15), 0.2 * pace * dice.chance(0.5))
        slope = dice.between(0, 1) * slope + dice.sign(0.8) * dice.between(0, 1.5)
        slope += dice.chance(0.3) * dice.shifts(1.5)
        level += unrest * dice.size(0.2, 8 if coarse else 2.5) * slope.cumsum() / pace
    if dice.chance(0.12):
        period = max(3, cycle * dice.size(2, 10)) if dice.chance(0.6) else dice.size(3, 60)
        level += unrest * dice.size(0.3, 3) * dice.wave(period)
    return level


def _upsets(dice: Dice, longest: float) -> np.ndarray:
    upsets = np.zeros(dice.steps)
    if dice.chance(0.25):
        upsets += dice.size(0.5, 4) * dice.shifts(dice.size(0.5, 4))
    if dice.chance(0.4):
        upsets += dice.size(0.5, 4) * dice.events(dice.size(0.7, 6), longest)
    if dice.chance(0.4):
        upsets += dice.size(0.7, 5) * dice.events(dice.steps * dice.size(0.002, 0.03), 2)
    return upsets


def _as_amounts(dice: Dice, pattern: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Never negative: far above zero, multiplicative, cut off, saturating or counted."""
    values, form = standardised(pattern + rest), dice.rng.random()
    if form < 0.32:
        return values - values.min() + dice.size(0.2, 30)
    if form < 0.72:
        return np.exp((values * dice.size(0.05, 1.1)).clip(-6, 4))
    if form < 0.77:
        return np.maximum(values + dice.between(-0.6, 1.6), 0)
    if form < 0.82 and pattern.any():  # like sunshine
        daylight = np.maximum(pattern - np.quantile(pattern, dice.between(0.05, 0.55)), 0)
        return daylight * np.exp(dice.size(0.1, 0.6) * standardised(rest).clip(-4, 4))
    if form < 0.86:
        return 1 + np.tanh(values * dice.size(0.5, 2) + dice.between(-1, 1))
    rates = dice.size(0.3, 300) * np.exp((values * dice.size(0.2, 1.3)).clip(-6, 4))
    return dice.rng.poisson(rates).astype(float)


def _with_outages(dice: Dice, amounts: np.ndarray, cycle: float, coarse: bool) -> np.ndarray:
    if dice.chance(0.08):
        dips = np.abs(dice.events(dice.size(0.7, 5), 3 * cycle))
        amounts = amounts * np.exp(-dips * dice.size(0.5, 4))
    if dice.chance(0.05):  # a collapse, and a slow recovery
        ages = dice.times - dice.below(dice.steps)
        length = dice.size(2, 20) * (cycle / 6 if coarse else cycle)
        left = np.exp(-((np.abs(ages) / length) ** dice.between(1, 3))) * (ages >= 0)
        amounts = amounts * (1 - min(1, dice.between(0.3, 1.2)) * left)
    return amounts


def generate(rng: np.random.Generator, kind: Kind, steps: int) -> np.ndarray:
    dice, season = Dice(rng, steps), kind.seasons.season
    cycle = season if season > 1 or kind.coarse else dice.size(1, 30)
    pattern, strength = _pattern(dice, kind)
    volatility = np.exp(dice.size(0.05, 0.6) * dice.wander(dice.size(1, 20) * max(cycle, 4)))
    if dice.chance(0.5):
        volatility *= np.exp(dice.between(0, 0.6) * standardised(pattern)).clip(0.1, 4)

    def shocks() -> np.ndarray:
        return dice.shocks(steps) * volatility

    noisy = dice.chance(0.75 if season < 24 else 0.5)
    noise = shocks() * (dice.size(0.25, 1.3) if noisy else dice.size(0.02, 0.3))
    if dice.chance(0.15):
        noise[1:] += dice.between(-0.5, 0.8) * noise[:-1]
    if dice.chance(0.04):  # like a price
        pattern, strength, rest = 0 * pattern, 0, shocks().cumsum() + 0.2 * noise
    else:
        rest = _level(dice, kind, cycle, shocks) + noise
    rest += math.hypot(1.5, strength / 3) * _upsets(dice, cycle * (1.5 if kind.coarse else 4))

    values = pattern + rest
    if dice.chance(0.86):
        values = _with_outages(dice, _as_amounts(dice, pattern, rest), cycle, kind.coarse)
    if dice.chance(0.06):
        resolution = values.std() * dice.size(0.03, 0.6) + 1e-9
        values = np.round(values / resolution) * resolution
    return values
