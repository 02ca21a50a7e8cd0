"""The part of a generated series that repeats, for each kind of step."""

from typing import NamedTuple

import numpy as np

from .dice import Dice, standardised

_YEAR = 365.25


class Days(NamedTuple):
    weekday: np.ndarray  # 0 is a Monday
    date: np.ndarray  # the day of the year
    off: np.ndarray  # how much of a holiday it is: 1 for as quiet as a Sunday


def _days(dice: Dice, count: int, week: int = 7) -> Days:
    """That many days of a made-up calendar; with a `week` of 5, business days."""
    days = np.arange(count * 7 // week + 8) + dice.below(1461 * 7)
    weekday, date, off = days % 7, (days % _YEAR).astype(int), np.zeros(len(days))

    def within(start: int | np.ndarray, length: int) -> np.ndarray:
        return (start <= date) & (date < start + length)

    for _ in range(2 + dice.below(9)):  # on a fixed date, or on a weekday near one
        start, wanted = dice.below(358), (0, 0, 3, 4)[dice.below(4)]
        hit = date == start if dice.chance(0.55) else within(start, 7) & (weekday == wanted)
        off = np.maximum(off, hit * min(1, dice.between(0.4, 1.4)))
    if dice.chance(0.8):  # like the end of the year
        start, length = dice.below(340), 9 + dice.below(12)
        fading = 1 - dice.between(0, 0.8) * (date - start) / length
        off = np.maximum(off, within(start, length) * fading * dice.between(0.3, 1))
        off[(date == start + 1) | (date == start + 2) | (date == start + 8)] = dice.between(1, 1.5)
    if dice.chance(0.6):  # like Easter
        starts = dice.below(300) + dice.rng.integers(35, size=40)[(days // _YEAR).astype(int)]
        friday = within(starts, 7) & (weekday == 4)
        off = np.maximum(off, friday | np.roll(friday, 3))
    beside = dice.between(0, 0.35) * np.maximum(np.roll(off, 1), np.roll(off, -1))
    off = np.maximum(off, beside) * dice.chance(0.8)
    return Days(*(own[weekday < week][:count] for own in (weekday, date, off)))


def _weekday_levels(dice: Dice) -> np.ndarray:
    """Mostly near 0 on workdays and near -1 on Sundays."""
    levels = dice.rng.standard_normal(7) * dice.size(0.02, 0.3)
    if dice.chance(0.2):
        return levels + 0.4 * dice.rough_shape(7)
    monday, friday, saturday = (
        dice.between(0, 0.15),
        dice.between(-0.15, 0.25),
        dice.between(0.4, 1.05),
    )
    return levels - [monday, 0, 0, 0, friday, saturday, 1]


def _year_shape(dice: Dice) -> np.ndarray:
    """For each date: the seasons, and spells such as school holidays."""
    shape = dice.shape(366) if dice.chance(0.4) else dice.smooth_shape(366)
    for _ in range(dice.rng.poisson(1.5)):
        start, length = dice.below(350), round(dice.size(5, 45))
        shape[start : start + length] += dice.rng.standard_normal() * dice.size(0.2, 1.5)
    return shape


def of_days(dice: Dice, week: int) -> np.ndarray:
    (weekday, date, off), levels = _days(dice, dice.steps, week), _weekday_levels(dice)
    year = _year_shape(dice)[date]
    gain = dice.size(0.02, 0.35) * dice.wander(dice.size(30, 600))
    gain += dice.chance(0.3) * dice.between(-0.4, 0.5) * year
    pattern = (levels - levels.mean())[weekday] * np.exp(gain)
    change = dice.size(0.01, 0.2) * dice.wander(dice.size(60, 1000), 20)
    pattern += change * dice.rough_shape(7)[weekday]
    like_sunday = (levels[6] - levels[weekday]) * dice.between(0.8, 1.2) - dice.between(0, 0.3)
    pattern += off * (like_sunday if dice.chance(0.75) else -dice.between(0.3, 1.5))
    pattern *= 2.2 * dice.sign(0.8) * (1 if dice.chance(0.8) else dice.size(0.001, 0.3))
    if dice.chance(0.88):
        pattern += dice.size(0.25, 3) * year * np.exp(dice.size(0.04, 0.3) * dice.wander(300))
    if dice.chance(0.08):
        pattern += dice.size(0.1, 1) * dice.rough_shape(31)[(date % (_YEAR / 12)).astype(int)]
    return 0.6 * pattern


def _weekly_changes(dice: Dice, workday: np.ndarray, count: int) -> np.ndarray:
    """`[days, season]`: how weekends, holidays and each weekday differ from the `workday`."""
    season, (weekday, _, off) = len(workday), _days(dice, count)
    later, own = np.roll(workday, round(dice.between(0, 0.1) * season)), dice.between(0, 0.8) ** 2
    sunday = (1 - own) * later + own * dice.shape(season)
    sunday = workday.min() + (sunday - workday.min()) * dice.between(0.05, 1.1)
    sunday -= dice.between(0, 0.4)
    share = np.maximum(-_weekday_levels(dice)[weekday], np.where(off > 0, off, -np.inf))
    shapes = np.stack([dice.shape(season) for _ in range(3)])
    quirks = dice.rng.standard_normal((7, 3)) * np.array([[0.3] * 4 + [0.7, 1, 1]]).T
    resting = min(dice.size(0.35, 3), 1) * share[:, None] * (sunday - workday)
    return resting + dice.size(0.02, 0.3) * (quirks @ shapes)[weekday]


def of_clock(dice: Dice, season: int) -> np.ndarray:
    """For steps shorter than a day."""
    count, usual = dice.steps // season + 2, dice.shape(season)
    days, unrest = np.tile(usual, (count, 1)), dice.size(0.3, 1)
    if dice.chance(0.65):
        days += _weekly_changes(dice, usual, count)
    for memory in (dice.size(0.5, 3), dice.size(4, 60)):
        drift = dice.wander(memory, shocks=dice.shocks(count))
        days += unrest * dice.size(0.02, 0.3) * drift[:, None] * dice.shape(season)
    weather = dice.wander(
        season * dice.size(0.3, 3), season * dice.size(0.03, 0.3), dice.shocks(dice.steps)
    )
    climate = dice.wander(season * dice.size(5, 60), season)
    gain = np.exp(unrest * (dice.size(0.03, 0.5) * weather + dice.size(0.02, 0.3) * climate))
    if dice.chance(0.3):
        gain *= np.exp(-np.abs(dice.events(count / dice.size(6, 60), 1.5 * season)))
    pattern = (
        days.ravel()[dice.below(season) :][: dice.steps] - usual.min() * dice.between(0, 1)
    ) * gain
    if season >= 48 and dice.chance(0.2):
        pattern += dice.size(0.1, 2) * np.resize(dice.rough_shape(season // 24), dice.steps)
    return pattern


def _evolving(dice: Dice, season: int, shape: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The `shape` at a drifting height, with a drifting share of the `other`."""
    height, share = (dice.wander(season * dice.size(low, 30), season / 2) for low in (2, 1))
    pattern = shape * np.exp(dice.size(0.03, 0.4) * height) + dice.size(0.03, 0.5) * share * other
    if season > 12:
        return pattern
    moves = dice.rng.standard_normal((dice.steps // season + 1, season)) * dice.size(0.01, 0.22)
    return pattern + (moves - moves.mean(1, keepdims=True)).cumsum(0).ravel()[: dice.steps]


def of_weeks(dice: Dice, season: int) -> np.ndarray:
    dates = ((7 * dice.times + dice.below(365)) % _YEAR).astype(int)
    return _evolving(dice, season, _year_shape(dice)[dates], dice.shape(366)[dates])


def of_period(dice: Dice, season: int) -> np.ndarray:
    """Repeats after exactly a season."""
    if season == 1:
        return np.zeros(dice.steps)
    draw = dice.rough_shape if season <= 12 or dice.chance(0.15) else dice.shape
    phases = (dice.times + dice.below(season)) % season
    return _evolving(dice, season, draw(season)[phases], draw(season)[phases])


def of_months(dice: Dice, season: int) -> np.ndarray:
    pattern = of_period(dice, season)
    if dice.chance(0.5):
        return pattern
    months = np.datetime64("1980-01") + dice.below(336) + np.arange(dice.steps + 1)
    firsts, busy = months.astype("M8[D]"), ("1111100", "0001110", "0000110")[dice.below(3)]
    busy_days = np.busday_count(firsts[:-1], firsts[1:], weekmask=busy)
    return pattern + dice.size(0.03, 0.35) * standardised(busy_days)


def of_cycle(dice: Dice, season: int) -> np.ndarray:
    """Repeats after about a season, as a cycle that was found in the values does."""
    if dice.chance(0.5):
        return of_period(dice, season)
    slip = dice.size(0.01, 0.3) * dice.wander(5 * season, season)
    turns = dice.times / (season + dice.between(-0.4, 0.4)) + slip + dice.rng.random()
    phases = np.floor(512 * turns).astype(int) % 512
    return _evolving(dice, season, dice.shape(512)[phases], dice.shape(512)[phases])
