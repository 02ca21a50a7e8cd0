import numpy as np
import pandas as pd
import pytest
import torch

import tsfast
from tsfast.data import windows
from tsfast.data.synthetic import generated_frame

FRAME = generated_frame(400)
TINY = {"d_model": 16, "heads": 2, "layers": 1, "d_ff": 16, "epochs": 2, "progress": False}


def tiny(model="emaformer", **options):
    return tsfast.Forecaster(model, **{"lookback": 24, "horizon": 6, **TINY, **options})


def assert_same_weights(a, b, tolerance=0):
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def trained():
    return tiny().fit(FRAME)


@pytest.mark.parametrize("model", ["emaformer", "freeformer", "tsformer"])
def test_each_model_beats_the_seasonal_repeat(model):
    frame = generated_frame(1200)
    forecaster = tiny(
        model, lookback=48, d_model=32, d_ff=64, epochs=8, learning_rate=3e-3, schedule="cosine"
    ).fit(frame)
    metrics = forecaster.metrics
    assert metrics["test"]["windows"] == 240 - 6 + 1
    assert metrics["test"]["mse"] < metrics["baselines"]["seasonal_repeat"]["mse"]
    assert metrics["baselines"]["ridge"]["mse"] < metrics["baselines"]["seasonal_repeat"]["mse"]


def test_metrics_by_hand(trained):
    values = FRAME.set_index("date")
    forecasts = np.stack([trained.predict(values[:t]) for t in range(320, 395)])
    targets = np.stack([values[t : t + 6] for t in range(320, 395)])
    repeats = np.stack([values[t - 24 : t - 18] for t in range(320, 395)])
    scale, test = values[:280].std(ddof=0).to_numpy(), trained.metrics["test"]
    correlations = [
        np.corrcoef(forecasts[..., c].ravel(), targets[..., c].ravel())[0, 1] for c in range(3)
    ]
    assert test["mse"] == pytest.approx((((forecasts - targets) / scale) ** 2).mean(), rel=1e-4)
    assert test["original_units"]["mae"] == pytest.approx(
        np.abs(forecasts - targets).mean(), rel=1e-4
    )
    assert test["corr"] == pytest.approx(np.mean(correlations), rel=1e-4)
    assert trained.metrics["baselines"]["seasonal_repeat"]["mae"] == pytest.approx(
        np.abs((repeats - targets) / scale).mean(), rel=1e-4
    )


def test_the_forecast_follows_the_end(trained):
    forecast = trained.predict(FRAME[-24:])
    assert list(forecast.columns) == ["load", "temperature", "price"]
    assert list(forecast.index) == list(
        pd.date_range(FRAME["date"].iloc[-1], periods=7, freq="h")[1:]
    )
    assert 0 < forecast.attrs["gate"] < 1
    unnamed = FRAME.set_index("date").rename_axis(None)
    pd.testing.assert_frame_equal(trained.predict(unnamed), forecast, check_names=False)
    for same in (FRAME, FRAME[5:], FRAME[FRAME.columns[::-1]].assign(note="x")):
        pd.testing.assert_frame_equal(trained.predict(same), forecast)


def test_past_the_horizon_the_model_reads_its_own_output(trained):
    long = trained.predict(FRAME, steps=10)
    extended = pd.concat([FRAME, long[:6].reset_index()])
    np.testing.assert_allclose(long[6:], trained.predict(extended)[:4], rtol=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME[-23:], "needs the last 24 rows; the data has 23"),
        (FRAME.drop(columns="price"), "the column 'price' is missing"),
        (FRAME[::2], "steps of 2 hours, but the model was trained on steps of 1 hour"),
        (FRAME.assign(price=np.nan), "the column 'price' has no value"),
        (FRAME.assign(price=1e300), "overflowed"),
        ([1, 2], "data must be a path, a DataFrame or an array"),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_prediction_errors(trained, data, message):
    with pytest.raises(ValueError, match=message):
        trained.predict(data)


def test_the_test_rows_influence_nothing(trained):
    noisy = FRAME.copy()
    noisy.iloc[320:, 1:] = np.random.default_rng(0).normal(size=(80, 3)) * 1000
    other = tiny().fit(noisy)
    assert_same_weights(other, trained)
    assert other.run.describe()["scalers"] == trained.run.describe()["scalers"]
    assert other.metrics["history"] == trained.metrics["history"]


@pytest.mark.parametrize("batch_size", [1, 16, 1000])
def test_evaluation_does_not_depend_on_the_batch_size(trained, batch_size):
    got = trained.evaluate(FRAME, batch_size)["test"]
    for key in ("mse", "mae", "corr", "windows"):
        assert got[key] == pytest.approx(trained.metrics["test"][key], rel=1e-5)


def test_other_data_is_scored_on_unseen_dates(trained):
    assert trained.evaluate(FRAME[5:])["test"]["windows"] == 75
    assert trained.evaluate(FRAME[320:])["test"]["windows"] == 51
    assert "training saw" in trained.evaluate(FRAME[:100])["scored"]


@pytest.mark.parametrize("model", ["emaformer", "freeformer", "tsformer"])
def test_blanks_and_extreme_columns(model):
    frame = FRAME.assign(large=FRAME["load"] * 1e6, constant=5.0, level=1e9 + FRAME["price"] / 1000)
    frame.loc[[0, 50, 51, 350, 398, 399], "load"] = np.nan
    forecaster = tiny(model).fit(frame)
    forecast = forecaster.predict(frame)
    assert "6 missing values" in forecaster.metrics["notes"][0]
    assert np.isfinite(forecaster.metrics["test"]["mse"])
    assert (
        (forecast - frame.iloc[:, 1:].mean()).abs()
        < 6 * frame.iloc[:, 1:].std() + 0.02 * (forecast.columns == "constant")
    ).all(axis=None)


def test_a_missing_target_is_not_scored(trained):
    frame = FRAME[320:350].copy()
    errors = (trained.predict(frame[:24]) - frame[24:].set_index("date")).abs()
    frame.loc[347:, "load"] = errors.iloc[3:, 0] = np.nan
    assert trained.evaluate(frame)["test"]["original_units"]["mae"] == pytest.approx(
        np.nanmean(errors), rel=1e-4
    )


def test_many_series():
    frame = pd.concat(
        [
            FRAME.assign(site="a"),
            FRAME[:300].assign(site="b", load=FRAME["load"] * 100),
            FRAME[:30].assign(site="c"),
        ]
    )
    forecaster = tiny(id="site", target="load").fit(frame)
    forecast = forecaster.predict(frame)["load"]
    assert forecaster.metrics["test"]["windows"] == 75 + 55
    assert forecast["b"].index[0] == FRAME["date"][300]
    assert 300 < forecast["c"].mean() < 700 < 30_000 < forecast["b"].mean()


def test_holidays_and_every_loss_term():
    frame = FRAME.assign(closed=FRAME["date"].dt.day == 3)
    forecaster = tiny(
        holiday="closed", gate_weight=0.1, difference_weight=0.1, alpha=(0.2, 0.8), learn_alpha=True
    ).fit(frame)
    assert not forecaster.predict(frame, 9).equals(forecaster.predict(frame.assign(closed=True), 9))


def test_a_series_on_disk_trains_like_one_in_memory(tmp_path, monkeypatch):
    np.save(path := tmp_path / "series.npy", FRAME.iloc[:, 1:].to_numpy(np.float32))
    loaded = tiny().fit(path)
    monkeypatch.setattr(windows, "MAX_LOADED", 0)
    assert_same_weights(tiny().fit(path), loaded)
    assert loaded.predict(path).index[0] == 400
