import copy

import pytest
import torch
import transformers as hf

import tsfast

from .converting import (
    assert_converts,
    assert_same_model,
    assert_wholly_converted,
    biased,
    launches,
    randomise_biases,
)

PATCHES = {"context_length": 50, "patch_length": 8, "patch_stride": 5, "prediction_length": 6}


def patchtst(kind=hf.PatchTSTForPrediction, **options):
    sizes = {"num_input_channels": 3, "d_model": 16, "ffn_dim": 20, "num_hidden_layers": 1}
    model, x = kind(hf.PatchTSTConfig(**sizes | PATCHES | options)), torch.randn(2, 50, 3)

    def run(model):
        past = x.to(model.device)
        future = {"future_values": past[:, :6]} if kind is hf.PatchTSTForPrediction else {}
        return model(past, **future).loss.cpu()

    return model.requires_grad_(), run  # as from_pretrained leaves it


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (hf.PatchTSTForPrediction, {"channel_attention": True}),
        (hf.PatchTSTForPrediction, {"pre_norm": False, "norm_type": "layernorm"}),
        (hf.PatchTSTForPretraining, {"random_mask_ratio": 0.4, "pre_norm": False}),
        (hf.PatchTSTForPretraining, {"channel_consistent_masking": True, "mask_value": 1}),
        (hf.PatchTSTForPretraining, {"mask_type": "forecast", "activation_function": "silu"}),
    ],
)
def test_patchtst(numba, kind, options):
    assert_wholly_converted(assert_converts(*patchtst(kind, **options)))


def test_patchtst_on_triton(triton):
    model, run = patchtst(hf.PatchTSTForPretraining)
    assert_converts(model.to(triton.device), run)


def test_patchtst_returns_its_attention_weights():
    model, x = patchtst(attn_implementation="eager")[0].eval(), torch.randn(2, 50, 3)
    converted = tsfast.convert(copy.deepcopy(model), max_distance=3)
    weights = [each(x, output_attentions=True).attentions for each in (converted, model)]
    torch.testing.assert_close(*weights)


def test_patchtsmixer(numba):
    config = hf.PatchTSMixerConfig(**PATCHES, num_input_channels=3, self_attn=True, dropout=0.0)
    x = torch.randn(2, 50, 3)
    model = hf.PatchTSMixerForPrediction(config).eval()
    assert_wholly_converted(assert_converts(model, lambda m: m(x).prediction_outputs))


def sequence_model(name, **options):
    sizes = {"prediction_length": 4, "context_length": 12, "lags_sequence": [1, 2], "d_model": 16}
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0)
    rates |= dict.fromkeys(("encoder_layerdrop", "decoder_layerdrop"), 0.0)
    config = getattr(hf, f"{name}Config")(**sizes, **rates, num_time_features=1, **options)
    inputs = {
        "past_values": torch.randn(3, 14),
        "past_time_features": torch.randn(3, 14, 1),
        "past_observed_mask": torch.ones(3, 14),
        "future_time_features": torch.randn(3, 4, 1),
    }
    return getattr(hf, f"{name}ForPrediction")(config), inputs


SEQUENCE_MODELS = [
    ("TimeSeriesTransformer", {}),
    ("Informer", {}),
    ("Informer", {"attention_type": "full"}),
    ("Autoformer", {"label_length": 2, "moving_average": 5}),
]


@pytest.mark.parametrize(("name", "options"), SEQUENCE_MODELS)
def test_encoder_decoder_models(numba, name, options):
    model, inputs = sequence_model(name, num_parallel_samples=2, **options)
    future = torch.randn(3, 4)
    converted = assert_converts(model, lambda m: m(**inputs, future_values=future).loss)
    assert_wholly_converted(converted)
    found = []
    for each in (converted.eval(), model.eval()):
        torch.manual_seed(0)
        outputs = each(**inputs, future_values=future, output_attentions=True)
        found.append([each.generate(**inputs).sequences, outputs.decoder_attentions])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)  # sampling feeds on its own rounding


def _sequence(name, options):
    def build(implementation):
        model, inputs = sequence_model(name, attn_implementation=implementation, **options)
        return model, lambda m: m(**inputs, future_values=torch.ones(3, 4)).loss

    return build


def _timesfm(implementation):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_attention_heads": 2}
    lengths = {"patch_length": 4, "context_length": 32, "horizon_length": 4}
    config = hf.TimesFmConfig(
        **sizes, **lengths, num_hidden_layers=1, attn_implementation=implementation
    )
    series = [torch.randn(32), torch.randn(17)]
    return hf.TimesFmModelForPrediction(config), lambda m: m(series, freq=[0, 0]).mean_predictions


def _text(kind, config, **options):
    """For padding, causality, grouped queries and a position bias."""

    def build(implementation):
        model = kind(config(vocab_size=9, attn_implementation=implementation, **options)).eval()
        tokens, mask = torch.randint(9, (2, 7)), torch.arange(7) < torch.tensor([[7], [4]])
        return model, lambda m: m(tokens, attention_mask=mask).last_hidden_state

    return build


LLAMA = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    "build",
    [
        lambda implementation: patchtst(attn_implementation=implementation),
        _sequence(*SEQUENCE_MODELS[0]),
        _sequence(*SEQUENCE_MODELS[1]),
        _timesfm,
        _text(hf.LlamaModel, hf.LlamaConfig, **LLAMA, num_attention_heads=4, num_key_value_heads=2),
        _text(hf.T5EncoderModel, hf.T5Config, d_model=16, d_ff=8, d_kv=4, num_layers=1),
    ],
    ids=["PatchTST", "TimeSeriesTransformer", "Informer", "TimesFM", "Llama", "T5"],
)
def test_attn_implementation(numba, build):
    (eager, run), (ours, _) = build("eager"), build("tsfast")
    ours.load_state_dict(eager.state_dict())
    with launches() as families:
        assert_same_model(eager, ours, run)
    assert families == {"attention"}


@pytest.mark.parametrize("options", [{"max_distance": 3, "enhance": 9}, {"window": 1}])
@pytest.mark.parametrize("part", ["", "model.encoder"])
def test_biases_and_windows_survive_or_stop_the_load(tmp_path, options, part):
    model, run = patchtst(num_hidden_layers=2)
    randomise_biases(tsfast.convert(model.get_submodule(part), **options)).eval()
    kind, loaded = type(model), model.eval()
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder, max_shard_size="4KB")
        for choice in ({}, {"attn_implementation": "eager"}):
            with pytest.raises(ValueError, match=r"tsfast\.load_converted"):
                kind.from_pretrained(folder, **choice)
        loaded = tsfast.load_converted(kind, folder)
        assert len(biased(loaded)) == 2
        assert_same_model(model, loaded, run)


def test_a_model_without_biases_loads_as_ever(tmp_path):
    model, run = patchtst()
    tsfast.convert(model.eval()).save_pretrained(tmp_path)
    assert_same_model(model, type(model).from_pretrained(tmp_path), run)


def test_load_converted_names_what_is_wrong(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        tsfast.load_converted(hf.PatchTSTModel, tmp_path / "missing")
    with pytest.raises(ValueError, match="NeuralForecast or transformers"):
        tsfast.load_converted(torch.nn.Linear, tmp_path)
