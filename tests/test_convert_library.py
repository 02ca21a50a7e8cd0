"""Time-Series-Library is on no package index: TIME_SERIES_LIBRARY names a checkout of it."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tsfast
from bench import upstream_models

from .converting import assert_converts, assert_same_model, assert_wholly_converted, biased

FOLDER = os.environ.get("TIME_SERIES_LIBRARY")
pytestmark = pytest.mark.skipif(not FOLDER, reason="TIME_SERIES_LIBRARY names no checkout")


def build(name, **changes):
    sizes = {
        "seq_len": 48,
        "label_len": 12,
        "pred_len": 24,
        "d_model": 16,
        "d_ff": 20,
        "n_heads": 2,
    }
    options = sizes | {"dropout": 0.0} | changes
    return upstream_models.time_series_library(Path(FOLDER), name, 2, 3, **options)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("PatchTST", {}),
        ("iTransformer", {"activation": "relu"}),
        ("TimeXer", {}),
        ("TimeXer", {"features": "MS"}),
        ("Transformer", {}),
        ("Nonstationary_Transformer", {}),
        ("Autoformer", {}),
        ("DLinear", {}),
    ],
)
def test_models(numba, name, changes):
    assert_wholly_converted(assert_converts(*build(name, **changes)))


@pytest.mark.parametrize("name", ["Informer", "Crossformer"])
def test_models_with_layers_of_their_own(numba, name):
    model, run = build(name)
    assert_converts(model.eval(), run)


def test_de_stationary_attention_with_a_mask_and_its_weights(numba):
    inner = build("Nonstationary_Transformer").model.decoder.layers[0].self_attention
    inner.inner_attention.output_attention = True
    x, tau, delta = torch.randn(2, 6, 16), torch.rand(2, 1), torch.randn(2, 6)
    mask = SimpleNamespace(mask=torch.eye(6).bool().expand(2, 1, 6, 6))
    for part in (0, 1):
        assert_converts(inner, lambda layer, part=part: layer(x, x, x, mask, tau, delta)[part])


def test_wider_convolutions_keep_the_original_code(numba):
    model, run = build("iTransformer")
    model.encoder.attn_layers[0].conv1 = nn.Conv1d(16, 20, 3, padding=1)
    converted = assert_converts(model, run)
    assert "not of width 1" in str(tsfast.conversion_report(converted))
    assert_same_model(model, converted, run)


def test_crossformer_has_a_bias_on_its_attention_along_time_only():
    names = biased(tsfast.convert(build("Crossformer").model, max_distance=8))
    assert {name.split(".")[-2] for name in names} == {"time_attention"}
