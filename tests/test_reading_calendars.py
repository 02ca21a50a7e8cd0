"""The calendar comes from the data, and forecasts continue it."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas import offsets

from tsfast.data.grid import Clock
from tsfast.data.reading import read_table
from tsfast.data.series import Schema


def frame_of(times):
    return pd.DataFrame({"date": times, "y": np.arange(len(times), dtype=float)})


def read(times, **options):
    return read_table(frame_of(times), Schema(**options))


def stored(schema):
    return Schema.model_validate(json.loads(json.dumps(schema.model_dump(mode="json"))))


def every(freq, periods=120, start="2019-02-04", zone=None):
    return pd.date_range(start, periods=periods, freq=freq, tz=zone)


def hours(keep, freq="h", days=42, zone=None):
    times = pd.date_range("2024-02-19", periods=days, freq="D")
    times = pd.date_range(times[0], times[-1], freq=freq, tz=zone)
    return times[keep(times)]


def trading(times):
    return (times.day_of_week < 5) & (times.hour >= 9) & (times.hour < 17)


def on_day(day):
    return pd.DatetimeIndex([month + pd.DateOffset(day=day) for month in every("MS")])


CALENDARS = {
    **{
        freq: (every(freq), season)
        for freq, season in {
            **{"250ms": 345_600, "15min": 96, "h": 24, "D": 7, "B": 5, "W": 52, "2W": 26},
            **{"28D": 13, "30D": 12, "MS": 12, "ME": 12, "BMS": 12, "BME": 12, "SMS": 24},
            **{"SME": 24, "WOM-3FRI": 12, "QS": 4, "QE-NOV": 4, "BQE": 4, "YE": 1, "bh": 8},
        }.items()
    },
    "the 15th": (on_day(15), 12),
    "the 30th": (on_day(30), 12),
    "three a month": (on_day(1).union(on_day(11)).union(on_day(21)), 36),
    "the last Thursday": (every(offsets.LastWeekOfMonth(weekday=3)), 12),
    "Sunday to Thursday": (every(offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu")), 5),
    "closed on Sundays": (every(offsets.CustomBusinessDay(weekmask="1111110")), 6),
    "Monday, Wednesday, Friday": (every(offsets.CustomBusinessDay(weekmask="1010100")), 3),
    "Monday and Thursday": (every(offsets.CustomBusinessDay(weekmask="1001000")), 2),
    "closing prices": (every("B", start="2019-02-04 16:00"), 5),
    "half past": (hours(trading) + pd.Timedelta("30min"), 8),
    "a lunch break": (hours(lambda t: trading(t) & (t.hour != 12), "15min"), 28),
    "a short Saturday": (hours(lambda t: trading(t) | (t.day_of_week == 5) & (t.hour == 9)), 41),
    "night shifts": (hours(lambda t: (t.hour >= 22) | (t.hour < 6)), 8),
    "three readings a day": (hours(lambda t: t.hour.isin([7, 14, 21])), 3),
    "currency markets": (hours(lambda t: (t + pd.Timedelta("7h")).day_of_week < 5), 120),
}


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_the_calendar_continues(name, zone):
    times, season = CALENDARS[name]
    times = times.tz_localize(zone)
    table = read(times[:-20].delete(7))
    assert list(table.series[0].times) == list(times[:-20])
    assert list(table.futures(20)[0]) == list(times[-20:])
    assert (table.step.season, table.notes[0]) == (season, "1 step had no row")
    # Two rows show no weekend and no night: the run's calendar does.
    again = read_table(frame_of(times[-22:-20]), stored(table.schema))
    assert list(again.futures(20)[0]) == list(times[-20:])


@given(st.sampled_from(list(CALENDARS)), st.integers(0, 2**32), st.floats(0, 0.15))
def test_random_gaps_change_no_calendar(name, seed, share):
    times = CALENDARS[name][0]
    random = np.random.default_rng(seed)
    kept = random.random(len(times) - 5) >= share
    kept[-1] = True
    frame = frame_of(times[:-5])[kept].sample(frac=1, random_state=random)
    table = read_table(frame, Schema())
    assert list(table.futures(5)[0]) == list(times[-5:])
    values = table.series[0].values[:, 0]
    assert values[~np.isnan(values)].tolist() == np.flatnonzero(kept).tolist()


@pytest.mark.parametrize("share", [0.3, 0.6])
@pytest.mark.parametrize(("freq", "rows"), [("D", 200), ("h", 200), ("min", 6000)])
def test_sparse_rows_close_no_hours(freq, rows, share):
    times = every(freq, rows)
    kept = np.random.default_rng(0).random(rows) > share
    assert isinstance(read(times[kept]).step, Clock)


def test_outages_close_no_hours():
    times = every("h", 24 * 40)
    assert read(times.delete(slice(60, 900))).step == Clock(size=3600)


def test_one_weekend_is_enough():
    assert read(hours(trading)[:80]).futures(1)[0][0] == pd.Timestamp("2024-03-04 09:00")


def test_holidays_move_no_first_business_day():
    times = every(offsets.CustomBusinessMonthBegin(holidays=every("YS", 9)), 48)
    assert list(read(times).futures(3)[0]) == list(every("BMS", 51)[48:])


def test_gaps_and_blanks_are_counted():
    frame = frame_of(every("h")).assign(z=1.0)
    frame.loc[3, "z"] = np.nan
    table = read_table(frame.drop([10, 11]), Schema())
    missing = np.argwhere(np.isnan(table.series[0].values)).tolist()
    assert missing == [[3, 1], [10, 0], [10, 1], [11, 0], [11, 1]]
    assert [note.split()[0] for note in table.notes] == ["2", "5"]


def through_text(times):
    return pd.read_csv(io.StringIO(frame_of(times).to_csv(index=False)))


@pytest.mark.parametrize("start", ["2024-03-30", "2024-10-26"])
def test_daylight_saving(start):
    times = every("30min", 200, start, "Europe/Berlin")
    (series,) = read_table(through_text(times), Schema()).series
    assert list(series.times) == list(times)
    assert series.times[-1].utcoffset() == times[-1].utcoffset()
    table = read(times.tz_localize(None))
    if start == "2024-03-30":
        assert table.notes[0] == "2 steps had no row"
    else:
        assert table.notes[0].startswith("2 rows that daylight saving repeats")
        assert table.series[0].values[51:55, 0].tolist() == [51, 53, 54, 56]


@pytest.mark.parametrize(
    "local",
    [every("B", 60, "2024-02-01"), every("6h", 200, "2024-02-20"), hours(trading), every("MS")],
)
def test_offsets_keep_the_local_calendar(local):
    table = read_table(through_text(local[:-9].tz_localize("America/New_York")), Schema())
    assert table.notes == []
    assert list(table.futures(9)[0].tz_localize(None)) == list(local[-9:])


def test_a_clocks_jitter_is_no_error():
    times = every("h")
    table = read(times + pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, 120), "s"))
    assert table.step == Clock(size=3600)
    assert list(table.series[0].times) == list(times)


@pytest.mark.parametrize("late", [0, 2, 119])
@pytest.mark.parametrize(("freq", "days"), [("W", 1), ("W", -2), ("MS", 3), ("ME", 1)])
def test_a_late_report_keeps_its_step(freq, days, late):
    times = every(freq)
    table = read(times + pd.to_timedelta((np.arange(120) == late) * days, "D"))
    assert list(table.series[0].times) == list(times)
    assert table.notes == ["moved 1 row to the nearest step"]


@pytest.mark.parametrize(("freq", "unit", "spread"), [("MS", "D", 28), ("D", "h", 20)])
def test_one_reading_at_any_time_of_each_period(freq, unit, spread):
    times = every(freq)
    table = read(times + pd.to_timedelta(np.random.default_rng(0).integers(0, spread, 120), unit))
    assert list(table.series[0].times) == list(times)


def test_each_series_keeps_its_own_days():
    for freqs in ("W-MON", "W-THU"), ("QS-JAN", "QS-FEB"), ("MS", "ME"):
        frame = pd.concat(frame_of(every(freq)[:-3]).assign(id=n) for n, freq in enumerate(freqs))
        futures = read_table(frame, Schema(id="id")).futures(3)
        assert list(map(list, futures)) == [list(every(freq)[-3:]) for freq in freqs]


def test_numbers_as_the_axis():
    years = (1958 + (np.arange(900) + 0.5) / 12).round(4)
    table = read_table(pd.DataFrame({"year": years, "y": 1.5}), Schema())
    assert table.futures(1)[0][0] == pytest.approx(1958 + 900.5 / 12, abs=1e-3)
    table = read_table(pd.DataFrame({"step": [10, 15, 25, 30], "y": 1.5}), Schema())
    assert list(table.futures(2)[0]) == [35, 40]


@pytest.mark.parametrize(("how", "value"), [("mean", 62), ("sum", 124)])
@pytest.mark.parametrize("extra", ["2019-02-04 04:00", "2019-02-04 04:25"])
def test_repeated_and_off_grid_rows(extra, how, value):
    times = every("h").append(pd.DatetimeIndex([extra]))
    with pytest.raises(ValueError, match=r"row 121, .*--aggregate mean or --aggregate sum"):
        read(times)
    assert read(times, aggregate=how).series[0].values[3:6, 0].tolist() == [3, value, 5]


def test_a_rare_saturday_is_named():
    times = every("B", 300).append(pd.DatetimeIndex(["2019-03-02"]))
    with pytest.raises(ValueError, match=r"2019-03-02 .* 1 business day; .* or --freq D"):
        read(times)
    assert read(times, freq="D").step == Clock(size=86_400)


@pytest.mark.parametrize("freq", ["h", "6h", "D", "B", "W", "W-WED", "MS", "ME", "QS"])
@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
def test_events_are_averaged_as_pandas_does(freq, zone):
    seconds = np.sort(np.random.default_rng(0).integers(0, 400 * 86_400, 40_000))
    frame = frame_of(pd.Timestamp("2020-01-01", tz=zone) + pd.to_timedelta(seconds, "s"))
    table = read_table(frame, Schema(freq=freq, aggregate="mean"))
    expected = frame.resample(freq, on="date")["y"].mean()
    assert list(table.series[0].times) == list(expected.index)
    np.testing.assert_allclose(table.series[0].values[:, 0], expected)
    assert read_table(frame, stored(table.schema)).fingerprint() == table.fingerprint()


def test_events_without_a_step_ask_for_one():
    times = pd.Timestamp("2020") + pd.to_timedelta(np.random.default_rng(0).random(500), "D")
    with pytest.raises(ValueError, match="--freq"):
        read(times, aggregate="sum")


@pytest.mark.parametrize("freq", ["MS", "ME"])
def test_an_incomplete_period_is_not_summed(freq):
    frame = pd.DataFrame({"y": 1.0}, pd.date_range("2023-01-20", "2023-10-10"))
    table = read_table(frame, Schema(freq=freq, aggregate="sum"))
    np.testing.assert_array_equal(
        table.series[0].values[:, 0], [np.nan, 28, 31, 30, 31, 30, 31, 31, 30]
    )
    assert table.futures(1)[0][0].month == 10
    whole = read_table(frame["2023-02":"2023-09"], Schema(freq=freq, aggregate="sum"))
    assert whole.series[0].values.sum() == 242


@pytest.mark.parametrize("freq", ["often", "0h", "-1D", "1ns"])
def test_a_wrong_freq(freq):
    with pytest.raises(ValueError, match="freq must be a step"):
        read(every("h"), freq=freq)


@pytest.mark.parametrize(
    ("unit", "size", "times"),
    [
        ("seconds", 3600.0, every("h")),
        ("business days", 1, every("B")),
        ("months", 1, on_day(15)),
        ("months", 1, on_day(30)),
        ("months", 3, every("QS")),
        ("month ends", 3, every("QE")),
        ("month ends", 1, every("MS")),
        ("units", 2.0, pd.RangeIndex(0, 240, 2)),
    ],
)
def test_steps_of_format_1(unit, size, times):
    nulls = dict.fromkeys(["id", "holiday", "date_format", "decimal"])
    fields = {"time": "date", "target": ["y"], "step": {"unit": unit, "size": size}}
    table = read_table(frame_of(times[:-9]), Schema.model_validate(nulls | fields))
    assert list(table.futures(9)[0]) == list(times[-9:])


@pytest.mark.parametrize(("trained", "given"), [("h", "D"), ("D", "h"), ("MS", "QS"), ("B", "W")])
def test_another_step_than_the_models(trained, given):
    with pytest.raises(ValueError, match="but the model was trained on steps of"):
        read_table(frame_of(every(given)), read(every(trained)).schema)


def test_months_end_with_the_year_9999():
    with pytest.raises(ValueError, match="past the year 9999"):
        read(every("MS")).futures(100_000)
