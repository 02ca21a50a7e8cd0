import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import PatchTSTConfig, PatchTSTForPrediction, PatchTSTForPretraining

import tsfast
from examples.itransformer import FullAttention, Inverted

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


def stock_encoder(layer_type=nn.TransformerEncoderLayer, **options):
    return nn.TransformerEncoder(layer_type(32, 4, 48, 0.0, batch_first=True, **options), 2)


def randomise_biases(model):
    for name, bias in model.named_parameters():
        if name.endswith(("rel_bias", "enhance_bias")):
            nn.init.normal_(bias)
    return model


PADDING = torch.arange(12) >= torch.tensor([[11], [7], [9]])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padding", [None, PADDING])
@pytest.mark.parametrize("name", ["auto", "numba"])
def test_outputs_are_unchanged(training, padding, name):
    model, x = stock_encoder().train(training), torch.randn(3, 12, 32)
    converted = tsfast.convert(copy.deepcopy(model))
    assert type(converted.layers[1]) is tsfast.nn.TransformerEncoderLayer
    assert converted.state_dict().keys() == model.state_dict().keys()
    with torch.set_grad_enabled(training), tsfast.use_backend(name):
        torch.testing.assert_close(converted(x, None, padding), model(x, None, padding))


class Subclassed(nn.TransformerEncoderLayer):
    pass


@pytest.mark.parametrize("layer_type", [nn.TransformerEncoderLayer, Subclassed])
@pytest.mark.parametrize("padding", [None, PADDING])
@pytest.mark.parametrize("enhance", [None, 12])
def test_torchs_fast_path_does_not_bypass_the_biases(layer_type, padding, enhance):
    model, x = stock_encoder(layer_type).eval(), torch.randn(3, 12, 32)
    before = model(x, None, padding)
    randomise_biases(tsfast.convert(model, max_distance=4, enhance=enhance))
    with torch.no_grad():
        inferred = model(x, None, padding)
    torch.testing.assert_close(inferred[~PADDING], model(x, None, padding)[~PADDING])
    assert (inferred - before)[~PADDING].abs().max() > 0.05


def test_a_whole_transformer_survives_an_upgrade(numba):
    model, source, target = (
        nn.Transformer(16, 2, 1, 1, 20, 0.0),
        torch.randn(9, 2, 16),
        torch.randn(6, 2, 16),
    )
    causal = nn.Transformer.generate_square_subsequent_mask(6)
    before = model(source, target, tgt_mask=causal)
    tsfast.convert(model, max_distance=8, enhance="relative")
    assert (model(source, target, tgt_mask=causal) - before).abs().max() < 0.01
    assert model.decoder.layers[0].self_attn.biases()
    assert not model.decoder.layers[0].multihead_attn.biases()


def test_keeps_dtype_mode_hooks_and_frozen_and_tied_weights():
    model, calls = stock_encoder(dtype=torch.float64).eval(), []
    first, second = model.layers
    second.linear1.weight = first.linear1.weight
    first.self_attn.in_proj_weight.requires_grad_(False)
    first.register_forward_hook(lambda *_: calls.append(1))
    parameters = set(model.parameters())
    assert tsfast.convert(model, max_distance=2) is model
    assert parameters < set(model.parameters())
    assert second.linear1.weight is first.linear1.weight
    assert not first.self_attn.in_proj_weight.requires_grad
    assert first.self_attn.rel_bias.dtype == torch.float64
    assert not any(module.training for module in model.modules())
    model(torch.randn(1, 5, 32).double())
    assert calls == [1]


def test_converting_again_keeps_what_was_learned():
    model, x = (
        randomise_biases(tsfast.convert(stock_encoder(), max_distance=3)),
        torch.randn(2, 6, 32),
    )
    expected = model(x)
    for same in (
        tsfast.convert(model, max_distance=3),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(same(x), expected)


def test_says_when_there_is_nothing_to_swap():
    with pytest.warns(UserWarning, match="no layer to swap in Linear"):
        tsfast.convert(nn.Linear(2, 2))


def test_a_refusal_changes_nothing():
    model = nn.ModuleList(
        [nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2, add_zero_attn=True)]
    )
    with pytest.raises(ValueError, match="add_zero_attn"):
        tsfast.convert(model)
    assert type(model[0]) is nn.MultiheadAttention


@pytest.mark.parametrize("mask_flag", [False, True])
@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize(
    "mask", [None, SimpleNamespace(mask=torch.eye(6).bool().expand(2, 1, 6, 6))]
)
def test_inner_attention(numba, mask_flag, weights, mask):
    options = {"scale": 0.3, "attention_dropout": 0.0, "output_attention": weights}
    ours, theirs = (
        tsfast.nn.FullAttention(mask_flag, 3, **options),
        FullAttention(mask_flag, **options),
    )
    q, k, v = torch.randn(2, 6, 3, 4), torch.randn(2, 6, 3, 4), torch.randn(2, 6, 3, 5)
    by_keyword = ours(queries=q, keys=k, values=v, attn_mask=mask, tau=None, delta=None)
    for got in (ours(q, k, v, mask), by_keyword):
        torch.testing.assert_close(got, theirs(q, k, v, mask))
        assert got[0].is_contiguous()


def test_an_itransformer_is_upgraded(numba):
    model, x = Inverted(24, 8, 32, 4).eval(), torch.randn(2, 24, 5)
    before = model(x)
    torch.testing.assert_close(tsfast.convert(model)(x), before)
    tsfast.convert(model, max_distance=2, enhance=5)
    assert model.layers[0].attention.inner_attention.rel_bias.shape == (4, 5)
    assert 0 < (model(x) - before).abs().max() < 0.02


def test_an_edited_copy_of_full_attention_is_left_alone():
    def doubled(self, *args, **options):
        return 2 * FullAttention.forward(self, *args, **options)[0], None

    edited = type("FullAttention", (FullAttention,), {"forward": doubled})()
    with pytest.warns(UserWarning, match="no layer to swap"):
        assert type(tsfast.convert(edited)) is not tsfast.nn.FullAttention


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (PatchTSTForPrediction, {"channel_attention": True}),
        (PatchTSTForPretraining, {"random_mask_ratio": 0.4}),
        (PatchTSTForPretraining, {"channel_consistent_masking": True, "mask_value": 1}),
        (PatchTSTForPretraining, {"mask_type": "forecast"}),
    ],
)
def test_patchtst(kernels, kind, options):
    sizes = {"context_length": 50, "patch_length": 8, "patch_stride": 5, "prediction_length": 6}
    config = PatchTSTConfig(
        num_input_channels=3, d_model=16, ffn_dim=20, num_hidden_layers=1, **sizes, **options
    )
    model, x = kind(config).to(kernels.device), kernels.randn(2, 50, 3, grad=False)
    converted = tsfast.convert(copy.deepcopy(model))
    swapped = {
        type(m).__name__ for m in converted.modules() if type(m).__module__.startswith("tsfast")
    }
    assert swapped == {"Attention", "Patchify"} | (
        {"Masking"} if kind is PatchTSTForPretraining else set()
    )
    outcomes = []
    for one in (converted, model):
        torch.manual_seed(1)
        loss = one(x, **({"future_values": x[:, :6]} if kind is PatchTSTForPrediction else {})).loss
        loss.backward()
        outcomes.append([loss, *(p.grad for p in one.parameters())])
    torch.testing.assert_close(*outcomes)
    tsfast.convert(converted, max_distance=3, enhance="relative")
    assert converted(x, output_attentions=True).attentions[0].shape == (6, 4, 9, 9)
