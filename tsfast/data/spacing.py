"""Which calendar a table's times follow."""

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from .grid import (
    BUSINESS_DAYS,
    DAY,
    EVERY_DAY,
    HOUR,
    MINUTE,
    MONDAY,
    MONTH,
    SECOND,
    WEEK,
    Clock,
    Months,
    Opening,
    Step,
    Units,
    day_of,
)
from .times import Timeline, Times

TOLERANCE = 0.3  # of a step: a row that is nearer to the grid is moved onto it
_MOST_GAPS = 2**17  # that are looked at
_EXACT = 0.8  # if more of the usual gaps than this are equal, the clock does not waver
_RARELY = 0.05  # a time of the week that has a row in fewer weeks than this is closed

# The ways to name a day of the month, as `day_of` takes them. Of those that fit, the first wins.
_DATES = [(day, EVERY_DAY) for day in (-1, *range(1, 31))]
_NTH_WEEKDAYS = [(day, BUSINESS_DAYS) for day in (-1, *range(1, 11))] + [
    (day, f"{1 << weekday:07b}") for weekday in range(7) for day in (1, 2, 3, 4, -1)
]


def _usual(gaps: np.ndarray) -> tuple[float, float]:
    """The commonest gap, and the share of the gaps near it that equal it."""
    gaps = gaps[-_MOST_GAPS:]
    if (gaps == gaps[0]).all():
        return float(gaps[0]), 1.0
    # Rounding to two digits gathers gaps that differ only by a clock's jitter.
    scale = 10 ** (np.floor(np.log10(gaps)) - 1)
    coarse, counts = np.unique(np.round(gaps / scale) * scale, return_counts=True)
    near = gaps[np.abs(gaps / coarse[counts.argmax()] - 1) < TOLERANCE]
    exact, counts = np.unique(near, return_counts=True)
    share = counts.max() / len(near)
    return float(exact[counts.argmax()] if share > _EXACT else near.mean()), float(share)


def _round_gap(gap: float) -> float:
    """The step that a wavering clock aims at."""
    for unit in (WEEK, DAY, HOUR, MINUTE, SECOND, SECOND // 1000):
        whole = round(gap / unit) * unit
        if abs(whole - gap) < 0.02 * gap:
            return whole
    return gap


def _hits(dates: np.ndarray, day: int, weekdays: str) -> np.ndarray:
    return day_of(dates.astype("datetime64[M]"), day, weekdays) == dates


def _best_rule(dates: np.ndarray, rules: list[tuple[int, str]]) -> tuple[int, str]:
    return max(rules, key=lambda rule: _hits(dates, *rule).sum())


def _dates(line: Timeline) -> np.ndarray:
    return pd.unique(line.times.wall // DAY).astype("datetime64[D]")


def _share_on(step: Months, dates: np.ndarray) -> float:
    return float(np.any([_hits(dates, day, step.weekdays) for day in step.days], 0).mean())


def _months(dates: np.ndarray, gap: float) -> Months | None:
    """The days of the month that most `dates` fall on, if `gap` is near a count of months."""
    months = gap / MONTH
    if months > 0.8 and abs(months - round(months)) < 0.2:
        day, weekdays = _best_rule(dates, _DATES + _NTH_WEEKDAYS)
        return Months(size=round(months), days=(day,), weekdays=weekdays)
    a_month = round(1 / months)
    if a_month not in (2, 3) or len(dates) < 2 * a_month:
        return None
    days, left = [], dates
    for _ in range(a_month):
        day, weekdays = _best_rule(left, _DATES)
        days.append(day)
        left = left[~_hits(left, day, weekdays)]
    if len(set(days)) < a_month or len(left) > len(dates) / 2:
        return None
    return Months(size=1, days=tuple(sorted(days, key=lambda day: day % 32)))


def _runs(flags: np.ndarray) -> np.ndarray:
    """`[n, 2]`: where each run of True starts and ends."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _closed(slots: np.ndarray, cycle: int, a_day: int) -> np.ndarray:
    """Which steps of a day or week are empty so regularly that chance does not explain it.

    `slots` numbers the steps that have a row, in order, from a Monday's start.
    """
    turns, within = np.divmod(slots, cycle)
    rows, steps = np.bincount(within, minlength=cycle), np.arange(cycle)
    # A cycle without any row is an outage, and tells nothing about its steps.
    passes = 1 + np.count_nonzero(np.diff(turns)) - (steps < within[0]) - (steps > within[-1])
    empty = rows <= _RARELY * passes
    chance = 1 - (rows[~empty].sum() + 1) / (passes[~empty].sum() + 2)  # of a missing row
    closed, jumps = np.zeros(cycle, bool), np.diff(slots)
    steps = np.roll(steps, -int(empty.argmin()))  # so that no run wraps around
    for start, end in _runs(empty[steps]):
        run = steps[start:end]
        regular = passes[run].min() >= 3 and cycle * chance ** passes[run].sum() < 0.01
        weekend = 2 * a_day <= len(run) < 3 * a_day and 5 * a_day + a_day // 2 in run
        # A weekend needs to be seen only once, but between rows that are near it.
        crossed = weekend and ((jumps > len(run)) & (jumps <= 2 * len(run))).any()
        closed[run] = regular or (crossed and passes[run].min() >= 1)
    return closed


def with_opening(step: Step, line: Timeline) -> Step:
    """`step`, without the hours and weekdays in which no series has rows."""
    if not isinstance(step, Clock) or step.length < SECOND or DAY % step.length:
        return step
    size = int(step.length)
    if (line.gaps(line.times.ticks(step)) < 1.5 * size).all():
        return step
    delays = line.locate(Clock(size=step.size, local=True)).delays
    slots = np.sort((line.times.wall - delays - MONDAY) // size, kind="stable")
    slots = slots[np.append(True, np.diff(slots) > 0)]
    a_day = DAY // size
    closed = np.tile(_closed(slots, a_day, a_day), 7) | _closed(slots, 7 * a_day, a_day)
    if not closed.any() or closed.all():
        return step
    return Opening(size=step.size, spans=_runs(~closed).tolist())


def _dense_step(line: Timeline, gaps: np.ndarray, local: bool) -> Step | None:
    """Monday, Wednesday and Friday are no steps of two days, but some of the steps of one."""
    fine = Clock(size=np.gcd.reduce(line.gaps(line.times.wall)) / SECOND, local=local)
    step = with_opening(fine, line) if fine.length >= MINUTE else fine
    return step if gaps.mean() / SECOND < 4 * step.seconds else None


def find_step(line: Timeline) -> Step:
    times = line.times
    gaps = line.gaps(times.real)
    if not len(gaps):
        raise ValueError("at least two different times are needed to tell the step between rows")
    gap, share = _usual(gaps)
    if not times.dated:
        return Units(size=float(f"{gap:.9g}"))
    # Across daylight saving, steps are even either in real time or by the wall clock.
    wall_gaps = line.gaps(times.wall) if times.zone and gap > 1.5 * HOUR else gaps[:0]
    if local := len(wall_gaps) > 0 and _usual(wall_gaps)[1] > share:
        gaps, (gap, share) = wall_gaps, _usual(wall_gaps)
    if share < 0.5:  # readings taken by hand, at any time of each day or month
        gap = next((one for one in (DAY, MONTH) if abs(np.median(gaps) / one - 1) < 0.2), gap)
    months = _months(_dates(line), gap) if gap > 8 * DAY else None
    if months and (share <= _EXACT or _share_on(months, _dates(line)) >= share):
        return months
    gap = gap if share > _EXACT else _round_gap(gap)
    steps = gaps[-_MOST_GAPS:] / gap
    misfits = np.mean(np.abs(steps - np.rint(steps)) > TOLERANCE)
    if misfits > 0.1 and (dense := _dense_step(line, gaps, local)):
        return dense
    return with_opening(Clock(size=gap / SECOND, local=local and gap % DAY > 0), line)


def on_own_days(step: Step, line: Timeline) -> Step:
    """One file dates its months by their first day, and the next by their last."""
    if not isinstance(step, Months) or not line.times.dated:
        return step
    dates = _dates(line)
    own = _months(dates, step.length)
    return own if own and _share_on(own, dates) > _share_on(step, dates) else step


def require_step(expected: Step, line: Timeline) -> None:
    """A few rows may not show a weekend or a night; they must only fill the expected grid."""
    if not len(line.gaps(line.times.real)) and expected.dated == line.times.dated:
        return
    if expected.dated == line.times.dated:
        jumps = np.diff(line.locate(expected).steps)[line.continues[1:]]
        if np.mean(jumps == 1) > 0.3:
            return
    found = find_step(line)
    if (found.dated, found.length) != (expected.dated, expected.length):
        raise ValueError(
            f"the data has steps of {found}, but the model was trained on steps of {expected}"
        )


def _sample(freq: str) -> pd.DatetimeIndex:
    """Enough of a pandas frequency's times to tell its calendar from them."""
    try:
        offset = to_offset(freq)
        start = pd.Timestamp("2001-01-01").as_unit("us")
        dates = pd.date_range(start, periods=3, freq=offset, unit="us")
        count = 200 if dates[2] - dates[0] < pd.Timedelta(days=14) else 30
        dates = pd.date_range(start, periods=count, freq=offset, unit="us")
        if dates[1] <= dates[0]:
            raise ValueError("it does not go forward")
    except (ValueError, ArithmeticError) as error:
        raise ValueError(
            f"freq must be a step such as 15min, h, D, B, W, MS, QS or YS; got {freq!r}"
        ) from error
    return dates


def step_of(freq: str) -> Step:
    dates = _sample(freq)
    return find_step(Timeline(Times.of(dates), np.zeros(len(dates), int)))


def periods_of(freq: str, times: Times) -> Times:
    """The time by which pandas names each row's period: its start, or for W and ME its last day."""
    step, start, offset = step_of(freq), Times.of(_sample(freq)).wall[:1], to_offset(freq)
    if isinstance(offset, pd.offsets.Week) or type(offset).__name__.endswith("End"):
        steps = step.floor(start, times.wall - DAY) + 1
    else:
        steps = step.floor(start, times.wall)
    wall = step.at(start, steps)
    if times.zone is None:
        return Times.plain(wall)
    # Only the hour that daylight saving repeats is two periods under one name.
    if step.length <= HOUR:
        return Times(wall, wall + times.real - times.wall, times.zone)
    return Times.of(pd.DatetimeIndex(Clock(size=1, local=True).times(wall, times.zone)))
