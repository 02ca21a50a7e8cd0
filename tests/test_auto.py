import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import tsfast
from tsfast.cli import app
from tsfast.data.synthetic import generated_frame, generated_sales
from tsfast.forecasting.blend import CHEAP
from tsfast.training import loop

from .test_distributed import torchrun

SMALL = {"max_steps": 12, "d_model": 16, "d_ff": 16, "layers": 1}
HOURLY = generated_frame(640)


def make(model="auto", **options):
    return tsfast.Forecaster(model, progress=False, **options)


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows)


def dated(values, freq="D", **others):
    times = pd.date_range("2020-01-01", periods=len(values), freq=freq)
    return pd.DataFrame({"date": times, "y": values, **others})


def weekly(rows, seed=0, size=5):
    return 100 + size * np.sin(2 * np.pi * np.arange(rows) / 7) + noise(rows, seed)


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def blended():
    return make(horizon=6, **SMALL).fit(HOURLY)


@pytest.fixture(scope="module")
def shops():
    frame = generated_sales(250, 7)
    return frame, make(id="shop", known="price").fit(frame)


def test_the_default_blends_all_members_and_beats_the_repeat(blended):
    metrics = blended.metrics
    assert list(metrics["weights"]) == [*CHEAP, "emaformer"]
    assert sum(metrics["final_weights"].values()) == pytest.approx(1)
    assert metrics["test"]["mae"] < 0.8 * metrics["baselines"]["seasonal_repeat"]["mae"]
    assert metrics["test"]["windows"] == 128 - 6 + 1
    pd.testing.assert_frame_equal(blended.predict(HOURLY[5:]), blended.predict(HOURLY))


def test_scores_are_those_of_the_fit_that_did_not_see_the_test_rows(blended):
    unrefitted = make(horizon=6, refit=False, **SMALL).fit(HOURLY)
    assert blended.metrics["test"] == unrefitted.metrics["test"]
    assert blended.evaluate(HOURLY)["test"] == unrefitted.evaluate(HOURLY)["test"]
    assert not np.allclose(blended.predict(HOURLY), unrefitted.predict(HOURLY), rtol=1e-4)
    noisy = HOURLY.copy()
    noisy.iloc[512:, 1:] = noise((128, 3)) * 1000
    other = make(horizon=6, refit=False, **SMALL).fit(noisy)
    torch.testing.assert_close(
        other.model.state_dict(), unrefitted.model.state_dict(), rtol=0, atol=0
    )
    assert other.run.facts.calibration == unrefitted.run.facts.calibration


def test_a_large_table_is_scored_on_a_sample_unless_its_split_is_given(monkeypatch):
    monkeypatch.setattr("tsfast.forecasting.parts.MOST_SCORED", 30)
    sampled = make("zero_shot", horizon=6, refit=False).fit(HOURLY)
    assert sampled.metrics["test"]["windows"] == 10
    assert sampled.evaluate(HOURLY)["test"] == sampled.metrics["test"]
    whole = make("zero_shot", horizon=6, split=(0.7, 0.1, 0.2)).fit(HOURLY)
    assert whole.metrics["test"]["windows"] == 128 - 6 + 1


def test_the_stored_forecaster_learns_from_the_newest_rows():
    offer = np.zeros(307)
    offer[[262, 275, 281, 293, 303]] = 1  # only among the test rows, and in the future
    frame = dated(weekly(307) + 40 * offer, offer=offer)
    frame.loc[300:, "y"] = np.nan
    assert make(known="offer").fit(frame).predict(frame)["y"].iloc[3] > 130


@pytest.mark.parametrize("rows", [4, 7, 13, 24, 40])
def test_short_monthly_files_get_the_cheap_members(rows):
    values = 100 + 20 * np.sin(2 * np.pi * np.arange(rows + 12) / 12) + noise(rows + 12)
    forecaster = make(horizon=12).fit(frame := dated(values[:rows], "MS"))
    forecast = forecaster.predict(frame, quantiles=[0.1, 0.9])
    assert list(forecaster.metrics["weights"]) == list(CHEAP)
    assert np.abs(forecast["y"] - values[rows:]).mean() < (3 if rows >= 24 else 25)
    assert (forecast["y_q0.1"] < forecast["y_q0.9"]).all()


@pytest.mark.parametrize("model", CHEAP)
def test_each_member_is_a_model(model, tmp_path):
    frame = dated(weekly(200))
    forecaster = make(model).fit(frame)
    assert np.abs(forecaster.predict(frame)["y"] - weekly(214)[200:]).mean() < 1.6
    forecaster.save(tmp_path)
    pd.testing.assert_frame_equal(
        tsfast.Forecaster.load(tmp_path).predict(frame), forecaster.predict(frame)
    )


@pytest.mark.parametrize("model", CHEAP)
def test_each_member_trains_by_command(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tsfast.training.plots.save", lambda *_: None)
    dated(weekly(60)).to_csv(data := tmp_path / "data.csv", index=False)
    assert model.replace("_", " ") in command(
        "train", data, "--model", model, "--out", tmp_path / "run"
    )


def test_the_repeat_is_the_true_season_whatever_the_lookback():
    values = np.tile(noise(288), 5) + 0.01 * noise(1440, 1)
    frame = dated(values, "5min")
    metrics = make("tsformer", lookback=24, horizon=6, **SMALL).fit(frame).metrics
    changes = np.abs(values[288:] - values[:-288])[-288:]
    expected = np.lib.stride_tricks.sliding_window_view(changes, 6).mean()
    repeat = metrics["baselines"]["seasonal_repeat"]
    assert repeat["original_units"]["mae"] == pytest.approx(expected, rel=1e-3)
    assert "The seasonal repeat baseline beats tsformer" in metrics["verdict"]
    alone = make("seasonal_repeat", horizon=6).fit(frame)
    np.testing.assert_allclose(alone.predict(frame)["y"], values[-288:-282], atol=1e-5)
    assert "verdict" not in alone.metrics
    short = make(horizon=6).fit(frame[:200]).metrics
    assert "seasonal_repeat" not in short["baselines"]


@pytest.mark.parametrize(("ago", "size"), [(3, 0), (5, 5), (10, 15), (30, 5), (90, 5)])
@pytest.mark.parametrize("jump", [50, -50])
def test_a_recent_jump_is_followed(ago, size, jump):
    values = weekly(314, ago, size)
    values[300 - ago :] += jump
    frame = dated(values[:300])
    assert np.abs(make().fit(frame).predict(frame)["y"] - values[300:]).max() < 8


def test_only_a_series_that_was_negative_gets_negative_forecasts():
    falling = np.linspace(60, 0.5, 120) + 0.1 * np.abs(noise(120))
    once = np.where(np.arange(120) == 0, -1, falling)
    frame = pd.concat([dated(falling, id="stock"), dated(once, id="balance")])
    forecast = make(id="id").fit(frame).predict(frame, steps=40, quantiles=[0.01])
    assert (forecast.loc["stock"] >= 0).all(axis=None)
    assert forecast.loc["balance", "y"].iloc[-1] < 0


@pytest.mark.parametrize("row", [3, 150, 195])
def test_an_outlier_changes_little(row):
    values = weekly(214)
    frame = dated(np.where(np.arange(200) == row, 999_999, values[:200]))
    forecast = make().fit(frame).predict(frame, quantiles=[0.1, 0.9])
    assert np.abs(forecast.to_numpy() - values[200:, None]).max() < 6


@pytest.mark.parametrize("model", ["emaformer", "freeformer", "tsformer"])
def test_an_old_outlier_leaves_a_transformer_as_it_was(model):
    options = {"lookback": 14, "horizon": 7, **SMALL}
    spoilt, blank = (dated(np.r_[first, weekly(200)]) for first in ([100, 999_999], [100, np.nan]))
    forecasts = [make(model, **options).fit(frame).predict(frame) for frame in (spoilt, blank)]
    pd.testing.assert_frame_equal(*forecasts)


def test_an_80_percent_band_holds_about_that_share():
    walks = 100 + noise((60, 212)).cumsum(1) * np.linspace(0.2, 2, 60)[:, None]
    frame = pd.concat(dated(walk[:200], id=n) for n, walk in enumerate(walks))
    forecaster = make(id="id", horizon=12, members=list(CHEAP)).fit(frame)
    forecast = forecaster.predict(frame, quantiles=[0.9, 0.1, 0.5]).sort_index()
    assert list(forecast.columns) == ["y", "y_q0.1", "y_q0.5", "y_q0.9"]
    point, low, middle, high = forecast.to_numpy().T.reshape(4, 60, 12)
    assert 0.72 < ((low < walks[:, 200:]) & (walks[:, 200:] < high)).mean() < 0.88
    assert (high - low)[:, -1].mean() > 2 * (high - low)[:, 0].mean()
    np.testing.assert_array_equal(middle, point)


@pytest.mark.parametrize("model", ["auto", "theta", "freeformer"])
def test_known_inputs_set_the_dates_and_move_the_forecast(model):
    heat, closed = 20 + 6 * noise(310, 1), np.isin(np.arange(310), [40, 95, 133, 190, 251, 304])
    values = weekly(310) + 2 * np.abs(heat - 20) - 30 * closed
    frame = dated(np.where(np.arange(310) < 300, values, np.nan), heat=heat, closed=closed)
    options = SMALL | {"lookback": 14} if model == "freeformer" else {}
    forecaster = make(model, known=["heat"], holiday="closed", **options).fit(frame)
    forecast = forecaster.predict(frame)
    assert list(forecast.index) == list(frame["date"][300:])
    assert np.abs(forecast["y"] - values[300:]).mean() < (6 if options else 2)
    open_all = forecaster.predict(frame.assign(closed=closed & (np.arange(310) < 300)))
    np.testing.assert_allclose(forecast["y"] - open_all["y"], -30 * closed[300:], atol=3)
    with pytest.raises(ValueError, match=r"the future of 'heat'.* it has 0 such rows"):
        forecaster.predict(frame[:300])
    with pytest.raises(ValueError, match="'heat' is blank at 2020-10-29"):
        forecaster.predict(frame.assign(heat=np.where(np.arange(310) == 302, np.nan, heat)))


def test_blank_rows_at_the_end_are_forecast(blended):
    frame = HOURLY.copy()
    frame.iloc[-9:, 1:] = np.nan
    pd.testing.assert_frame_equal(blended.predict(frame), blended.predict(HOURLY[:-9], steps=9))


def test_short_late_and_new_series_stop_nothing(capsys):
    parts = [dated(weekly(120), id="old"), dated(weekly(120) * 10, id="new")[-3:]]
    frame = pd.concat(parts).assign(late=lambda rows: rows["y"].where(rows["date"] > "2020-04-15"))
    unseen = pd.concat([frame, dated([7.0], id="one", late=np.nan)])
    forecast = make(id="id").fit(frame).predict(unseen)
    assert (forecast.loc["old"] - 100).abs().max(axis=None) < 10
    assert (forecast.loc["new"] - 1000).abs().max(axis=None) < 100
    np.testing.assert_allclose(forecast.loc["one"], [[7, np.nan]] * 14, atol=0.01)
    alone = tsfast.Forecaster("tsformer", 24, 6, id="id", **SMALL).fit(frame)
    capsys.readouterr()
    assert set(alone.predict(frame).index.get_level_values("id")) == {"old"}
    assert "with fewer than 24 rows: 'new'" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [{}, {"step": np.arange(404)}, {"step": np.arange(404) / 10}])
def test_appended_rows_do_not_bring_training_rows_into_the_score(steps):
    frame = pd.DataFrame(steps | {"y": noise(404).cumsum()})
    options = {"horizon": 2} | ({"time": "step"} if steps else {})
    alone = make("tsformer", lookback=24, **options, **SMALL).fit(frame[:400])
    assert alone.evaluate(frame)["test"]["windows"] == alone.metrics["test"]["windows"] + 4
    assert make(**options).fit(frame[:400]).evaluate(frame)["test"]["windows"] == 3


def test_a_backtest_by_hand(shops):
    frame, forecaster = shops
    found = forecaster.backtest(frame, origins=3)
    sales = frame.dropna().query("shop == 'north'")["sales"].to_numpy()
    origins = (229, 236, 243)
    errors = np.stack([np.abs(sales[t : t + 7] - sales[t - 7 : t]) for t in origins])
    units = np.array([np.abs(sales[7:t] - sales[: t - 7]).mean() for t in origins])
    sizes = np.stack([sales[t : t + 7] + sales[t - 7 : t] for t in origins])
    expected = [(errors / units[:, None]).mean(), (200 * errors / sizes).mean(), errors.mean()]
    np.testing.assert_allclose(
        found.by_series.loc["north", "sales", "seasonal_repeat"], expected, 1e-4
    )
    assert list(found.overall.index) == ["auto", "seasonal_repeat", "ridge"]
    assert len(found.by_step) == 7 * 3
    changed = frame.assign(sales=frame["sales"].mask(frame.index % 257 >= 229, frame["sales"] * 2))
    first = [own.forecasts.query("origin == 1") for own in (found, forecaster.backtest(changed, 3))]
    np.testing.assert_array_equal(first[0]["forecast"], first[1]["forecast"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "prophet"}, "model must be one of auto, "),
        ({"horizon": 0}, "horizon must be"),
        ({"horizon": 10**6}, "horizon must be at most 5000"),
        ({"lookback": 10**9}, "a lookback of 1000000000 needs"),
        ({"depth": 3}, "depth is not an option"),
        ({"members": ["arima"]}, "members"),
        ({"members": []}, "members"),
        ({"season": 10**9}, "season"),
        ({"long_season": 10}, "long_season must be a multiple"),
        ({"model": "theta", "d_model": 8}, "d_model is not an option"),
        ({"model": "seasonal_repeat", "lookback": 3}, "lookback must hold a season"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options).fit(dated(weekly(50)))


@pytest.mark.parametrize("quantiles", [[0], [10, 90], "0.1", [np.nan]])
def test_bad_quantiles(blended, quantiles):
    with pytest.raises(ValueError, match="quantiles must lie between 0 and 1"):
        blended.predict(HOURLY, quantiles=quantiles)


@pytest.mark.parametrize("step", [5, 15])
def test_a_killed_blend_resumes_to_the_same_forecast(blended, tmp_path, monkeypatch, step):
    original, calls = loop.Loop.step, []

    def dying(*arguments):
        calls.append(1)
        if len(calls) == step:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(loop, "_STEPS_PER_LOOK", 1)
    monkeypatch.setattr(loop.Loop, "step", dying)
    monkeypatch.setattr("tsfast.training.plots.save", lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        make(horizon=6, **SMALL).fit(HOURLY, out=tmp_path)
    make(horizon=6, **SMALL).fit(HOURLY, out=tmp_path, resume=True)
    assert len(calls) == 12 + 6 + 1  # only the step that died was taken again
    resumed = tsfast.Forecaster.load(tmp_path, progress=False)
    pd.testing.assert_frame_equal(*(own.predict(HOURLY, 6, [0.9]) for own in (resumed, blended)))


def test_a_stored_blend_still_opens():
    stored = Path(__file__).parent / "stored"
    forecaster = tsfast.Forecaster.load(stored / "auto", progress=False)
    expected = pd.read_csv(stored / "auto.csv", index_col=[0, 1])
    forecast = forecaster.predict(stored / "sales.csv", quantiles=[0.1, 0.9])
    np.testing.assert_allclose(forecast, expected, rtol=1e-4)


def test_the_commands(shops, tmp_path):
    frame, forecaster = shops
    frame.to_csv(data := tmp_path / "sales.csv", index=False)
    run, picture = tmp_path / "run", tmp_path / "next.png"
    assert "seasonal repeat" in command(
        "train", data, "--id", "shop", "--known", "price", "--out", run
    )
    text = command("predict", run, data, "--quantiles", "0.1,0.9", "--plot", picture)
    printed = pd.read_csv(io.StringIO(text), index_col=[0, 1])
    np.testing.assert_allclose(printed, forecaster.predict(frame, quantiles=[0.1, 0.9]), rtol=1e-5)
    assert max(map(len, text.splitlines()[1].split(","))) <= 10
    assert picture.read_bytes()[1:4] == (run / "forecast.png").read_bytes()[1:4] == b"PNG"
    assert "sMAPE seasonal repeat" in " ".join(
        command("backtest", run, data, "--origins", 2).split()
    )
    tables = json.loads(command("backtest", run, data, "--origins", 1, "--json"))
    assert len(tables["by_series"]) == 3 * 3


def onnx_forecast(forecaster, folder, **inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    forecaster.save(folder)
    command("export", folder, "--out", folder / "model.onnx")
    inputs = {
        name: x if x.dtype == np.int64 else x.astype(np.float32) for name, x in inputs.items()
    }
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)[0]


@pytest.mark.slow
def test_a_blend_in_onnx(blended, tmp_path):
    frames = [HOURLY, HOURLY.copy(), HOURLY[-70:], HOURLY.assign(price=40.0)]
    frames[1].iloc[[-30, -3], 1] = np.nan, 1e6
    frames[1].iloc[-8:, 3] += 200
    index = range(640 - blended.lookback, 640)
    x = np.stack([frame.iloc[:, 1:].reindex(index) for frame in frames])
    expected = [blended.predict(frame) for frame in frames]
    np.testing.assert_allclose(onnx_forecast(blended, tmp_path, x=x), expected, rtol=1e-3)


@pytest.mark.slow
def test_known_inputs_of_several_series_in_onnx(shops, tmp_path):
    frame, forecaster = shops
    scalers, rows = forecaster.run.scalers, forecaster.lookback + 7
    windows = np.stack(
        [frame.query("shop == @name")[["sales", "price"]][-rows:] for name in scalers]
    )
    mean, scale = np.array(list(scalers.values())).transpose(1, 0, 2)
    inputs = {"x": windows[:, :-7, :1], "known": windows[..., 1:], "series": np.arange(3)}
    got = onnx_forecast(forecaster, tmp_path, mean=mean, scale=scale, **inputs)
    np.testing.assert_allclose(got.reshape(-1, 1), forecaster.predict(frame), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_blend_under_torchrun(blended, tmp_path):
    HOURLY.to_csv(data := tmp_path / "data.csv", index=False)
    options = [f"--set={name}={value}" for name, value in SMALL.items()]
    torchrun(2, "tsfast", "train", data, "--horizon=6", "--out", tmp_path / "run", *options)
    shared = tsfast.Forecaster.load(tmp_path / "run", progress=False)
    np.testing.assert_allclose(shared.predict(HOURLY), blended.predict(HOURLY), rtol=2e-3)
