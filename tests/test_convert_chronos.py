import copy
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import tsfast

from .converting import assert_converts, assert_same_model, assert_wholly_converted

chronos = pytest.importorskip("chronos")

SIZES = {"d_model": 16, "d_kv": 4, "num_heads": 3, "d_ff": 20, "num_layers": 2, "dropout_rate": 0.0}
PATCHES = {"input_patch_size": 4, "input_patch_stride": 4, "use_reg_token": True}
COMMON = PATCHES | {"context_length": 256, "quantiles": [0.1, 0.5, 0.9]}


def bolt(**changes):
    from chronos.chronos_bolt import ChronosBoltModelForForecasting
    from transformers import T5Config

    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
    own = {"chronos_config": COMMON | {"prediction_length": 5}, "decoder_start_token_id": 0}
    return ChronosBoltModelForForecasting(T5Config(**SIZES | buckets | own | changes))


def chronos2(**changes):
    from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model

    own = COMMON | {"output_patch_size": 4, "max_output_patches": 4}
    config = Chronos2CoreConfig(**SIZES | changes, initializer_factor=1.0, chronos_config=own)
    return Chronos2Model(config)


def history(batch, length):
    """Series of different lengths, padded on the left as the pipelines do."""
    starts = torch.arange(batch)[:, None] * 9 % length
    return torch.randn(batch, length).masked_fill(torch.arange(length) < starts, torch.nan)


@pytest.mark.parametrize("length", [3, 90])  # the longer reaches past the last bucket
def test_bolt(kernels, length):
    x = history(3, length).to(kernels.device)
    converted = assert_converts(bolt().to(kernels.device), lambda m: m(x).quantile_preds.cpu())
    assert_wholly_converted(converted)


@settings(max_examples=12)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_chronos2(groups, embeds, forced):
    """Groups may come in any order. The embeddings include those of the padding."""
    torch.manual_seed(0)
    inputs = {"context": history(len(groups), 42), "group_ids": torch.tensor(groups)}

    def run(model):
        if embeds:
            # SDPA's gradient for a row of finfo.min is no derivative, so compare values alone.
            values = model.encode(**inputs)[0].last_hidden_state.detach()
            return values + model.shared.weight.sum()
        return model(**inputs, num_output_patches=2).quantile_preds

    with tsfast.use_backend("numba" if forced else "auto"):
        assert_wholly_converted(assert_converts(chronos2(), run))


def test_chronos2_groups_on_triton(triton):
    inputs = {"context": history(3, 14), "group_ids": torch.tensor([4, 1, 4])}
    inputs = {name: x.to(triton.device) for name, x in inputs.items()}
    model = chronos2(num_layers=1).to(triton.device)
    assert_converts(model, lambda m: m(**inputs).quantile_preds.cpu())


def test_chronos2_is_linear_in_the_batch():
    model = tsfast.convert(chronos2()).eval()
    work = []
    for batch in (200, 800):
        with (
            torch.no_grad(),
            tsfast.use_backend("reference"),
            FlopCounterMode(display=False) as mode,
        ):
            model(torch.randn(batch, 8))
        work.append(mode.get_total_flops())
    assert 3.9 < work[1] / work[0] <= 4


@pytest.mark.parametrize("build", [bolt, chronos2])
def test_dropout_keeps_its_distribution(build):
    model, x = build(dropout_rate=0.2).train(), torch.randn(1, 20).expand(4000, -1)
    with torch.no_grad():
        samples = [
            torch.cat([each(part).quantile_preds for part in x.split(250)])
            for each in (model, tsfast.convert(copy.deepcopy(model)))
        ]
    (spread, mean), (own_spread, own_mean) = (torch.std_mean(each, 0) for each in samples)
    assert ((own_mean - mean) / spread).abs().max() < 0.1  # 4.5 standard errors
    assert abs((own_spread / spread).mean() - 1) < 0.03


@pytest.mark.parametrize("build", [bolt, chronos2])
def test_a_hook_sees_what_it_saw_before(build):
    model, x, seen = build(), history(3, 30), []
    converted = tsfast.convert(copy.deepcopy(model))
    for each in (model, converted):
        each.encoder.register_forward_hook(lambda _, inputs, output: seen.append(output[0]))
        each.encoder.block[1].register_forward_hook(lambda _, inputs, out: seen.append(out[0]))
    assert_same_model(model, converted, lambda m: m(x).quantile_preds)
    torch.testing.assert_close(seen[2:], seen[:2])


def test_an_edited_t5_is_left_alone(monkeypatch):
    from transformers.models.t5 import modeling_t5

    buckets = modeling_t5.T5Attention._relative_position_bucket
    mirrored = staticmethod(lambda distance, *args, **options: buckets(-distance, *args, **options))
    monkeypatch.setattr(modeling_t5.T5Attention, "_relative_position_bucket", mirrored)
    x = history(2, 30)
    with pytest.warns(UserWarning, match="left T5Attention"):
        assert_converts(bolt(), lambda model: model(x).quantile_preds)


@pytest.mark.parametrize("build", [bolt, chronos2])
def test_it_saves_as_the_original_class(build, tmp_path):
    model, x = build().eval(), history(2, 30)
    tsfast.convert(copy.deepcopy(model)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architectures"] == [type(model).__name__]
    assert_same_model(model, type(model).from_pretrained(tmp_path), lambda m: m(x).quantile_preds)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chronos-bolt-tiny", "chronos-bolt-small", "chronos-2"])
def test_pretrained_pipelines(name):
    try:
        pipeline = chronos.BaseChronosPipeline.from_pretrained(f"amazon/{name}")
    except OSError as error:
        pytest.skip(f"amazon/{name} cannot be downloaded: {error}")
    series = [torch.arange(length).div(3).sin() + torch.randn(length) / 9 for length in (300, 41)]
    expected = pipeline.predict_quantiles(series, prediction_length=24)[0]
    assert_wholly_converted(tsfast.convert(pipeline.model))
    got = pipeline.predict_quantiles(series, prediction_length=24)[0]
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_example_fine_tunes(monkeypatch, capsys):
    from examples import chronos_bolt

    monkeypatch.setattr("sys.argv", ["chronos_bolt", "--steps", "40"])
    try:
        chronos_bolt.main()
    except OSError as error:
        pytest.skip(f"amazon/chronos-bolt-tiny cannot be downloaded: {error}")
    before, after = map(float, re.findall(r"loss, [\w-]+: (\S+)", capsys.readouterr().out))
    assert after < 0.7 * before
