import copy

import numpy as np
import pandas as pd
import pytest
import torch

import tsfast
from bench import upstream_models

from .converting import (
    assert_converts,
    assert_same_model,
    assert_wholly_converted,
    biased,
    randomise_biases,
)

neuralforecast = pytest.importorskip("neuralforecast")

PATCHTST = {"hidden_size": 16, "n_heads": 2, "linear_hidden_size": 20, "patch_len": 8, "stride": 4}
INVERTED = {"n_series": 3, "hidden_size": 16, "n_heads": 2, "d_ff": 20}
SEQUENTIAL = {"hidden_size": 16, "n_head": 2, "conv_hidden_size": 20}
QUIET = {"enable_progress_bar": False, "logger": False, "enable_model_summary": False}


def build(name, **options):
    rate = {} if name == "DLinear" else {"dropout": 0.0}
    return upstream_models.neuralforecast(name, 3, 32, **rate | options)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PatchTST", PATCHTST),
        ("PatchTST", PATCHTST | {"res_attention": False, "activation": "relu"}),
        ("iTransformer", INVERTED),
        ("TimeXer", INVERTED),
        ("VanillaTransformer", SEQUENTIAL),
        ("Autoformer", SEQUENTIAL),
        ("DLinear", {}),
    ],
)
def test_models(numba, name, options, training):
    model, run = build(name, **options)
    assert_wholly_converted(assert_converts(model.train(training), run))


@pytest.mark.parametrize("norm", ["BatchNorm", "LayerNorm"])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_residual_attention_with_a_learned_scale(numba, norm, pre_norm):
    from neuralforecast.models.patchtst import TSTEncoder

    options = {"res_attention": True, "n_layers": 3, "norm": norm, "pre_norm": pre_norm}
    encoder, x = TSTEncoder(7, 16, 2, 4, 6, 20, **options), torch.randn(3, 7, 16)
    assert_converts(encoder.requires_grad_(), lambda model: model(x))


def test_two_dropouts_in_a_row_keep_their_joint_rate():
    model = tsfast.convert(build("PatchTST", **PATCHTST, dropout=0.3).model)
    layer = model.model.backbone.encoder.layers[0]
    layer.pre_norm, x = True, torch.zeros(400, 8, 16)  # the residual is then zero
    assert abs((layer._attention(x, []) != 0).float().mean() - 0.7**2) < 0.01


@pytest.mark.parametrize("residual", [False, True])
def test_biases_apply_in_a_layer_that_a_hook_keeps_from_fusing(numba, residual):
    model, run = build("PatchTST", **PATCHTST, res_attention=residual)
    randomise_biases(tsfast.convert(model, max_distance=3, enhance="relative", window=5))
    hooked = copy.deepcopy(model)
    hooked.model.backbone.encoder.layers[1].ff[0].register_forward_hook(lambda *_: None)
    assert len(biased(model)) == 3
    assert_same_model(model, hooked, run)


def test_only_self_attention_gets_biases():
    names = biased(tsfast.convert(build("VanillaTransformer", **SEQUENTIAL).model, max_distance=2))
    assert sorted(name.split(".")[-2] for name in names) == ["attention"] * 2 + ["self_attention"]


def fitted(*models):
    days = pd.date_range("2024-01-01", periods=80)
    series = [
        pd.DataFrame({"unique_id": i, "ds": days, "y": np.sin(np.arange(80) / i)})
        for i in (1, 2, 3)
    ]
    forecaster = neuralforecast.NeuralForecast(list(models), freq="D")
    forecaster.fit(pd.concat(series))
    return forecaster


def trainable(name, options, **more):
    return build(name, **options, h=4, max_steps=3, windows_batch_size=8, **QUIET, **more).model


def test_fit_predict_save_and_load(numba, tmp_path):
    models = [trainable("PatchTST", PATCHTST), trainable("TimeXer", INVERTED)]
    forecaster = fitted(*(tsfast.convert(copy.deepcopy(model)) for model in models))
    assert all(any(e.swapped for e in tsfast.conversion_report(m)) for m in forecaster.models)
    forecast = forecaster.predict()
    pd.testing.assert_frame_equal(forecast, fitted(*models).predict(), atol=2e-3)
    forecaster.save(str(tmp_path), overwrite=True)
    loaded = neuralforecast.NeuralForecast.load(str(tmp_path))
    pd.testing.assert_frame_equal(loaded.predict(), forecast, atol=1e-5, check_like=True)


def test_biases_and_windows_survive_or_stop_the_load(tmp_path):
    forecaster = fitted(
        randomise_biases(tsfast.convert(trainable("iTransformer", INVERTED), 2, enhance=3)),
        tsfast.convert(trainable("PatchTST", PATCHTST), window=1),
    )
    forecast, kind = forecaster.predict(), neuralforecast.NeuralForecast
    for folder in (str(tmp_path / "first"), str(tmp_path / "second")):
        forecaster.save(folder)
        with pytest.raises(Exception, match=r"tsfast\.load_converted\(NeuralForecast, path\)"):
            kind.load(folder)
        forecaster = tsfast.load_converted(kind, folder)
        pd.testing.assert_frame_equal(forecaster.predict(), forecast, check_like=True)
    assert all(biased(model) for model in forecaster.models_init)


def test_one_model_loads_alone(tmp_path):
    model, run = build("iTransformer", **INVERTED)
    randomise_biases(tsfast.convert(model, max_distance=2)).save(str(tmp_path / "model"))
    assert_same_model(model, tsfast.load_converted(type(model), tmp_path / "model"), run)


def test_the_biases_of_a_part_survive_or_stop_the_load(tmp_path):
    model = trainable("iTransformer", INVERTED)
    randomise_biases(tsfast.convert(model.encoder.attn_layers, max_distance=2))
    forecaster, kind = fitted(model), neuralforecast.NeuralForecast
    forecaster.save(str(tmp_path), overwrite=True)
    with pytest.raises(Exception, match=r"tsfast\.load_converted"):
        kind.load(str(tmp_path))
    loaded = tsfast.load_converted(kind, tmp_path)
    pd.testing.assert_frame_equal(loaded.predict(), forecaster.predict(), atol=1e-5)
