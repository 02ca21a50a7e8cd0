import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tsfast
from tsfast.diagnostics.parity import evaluate
from tsfast.ops.attention import Options, packed_attention

from .helpers import assert_parity, assert_same_bits

# One per regime of the GPU: packed tokens, one tile, long rows.
LENGTHS = [7, 14, 150]


def heads(on, batch=2, count=2, queries=20, keys=None, size=16, value_size=None, dtype=None):
    keys, dtype = queries if keys is None else keys, dtype or torch.float32
    return {
        "q": on.randn(batch, count, queries, size, dtype=dtype),
        "k": on.randn(batch, count, keys, size, dtype=dtype),
        "v": on.randn(batch, count, keys, value_size or size, dtype=dtype),
    }


def biases(on, kind, tokens, count=2):
    return {
        "none": {},
        "relative": {"rel_bias": on.randn(count, 11)},
        "dense": {"enhance_bias": on.randn(tokens, tokens)},
        "both": {
            "rel_bias": on.randn(1, 2 * tokens - 1),
            "enhance_bias": on.randn(count, tokens, tokens),
        },
        "tables": {"rel_bias": on.randn(count, 41), "enhance_rel_bias": on.randn(1, 7)},
    }[kind]


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("kind", ["none", "relative", "dense", "both", "tables"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
def test_parity(kernels, tokens, kind, dropout_p):
    inputs = heads(kernels, 3 if tokens < 100 else 1, queries=tokens)
    assert_parity("attention", **inputs, **biases(kernels, kind, tokens), dropout_p=dropout_p)


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("kind", ["relative", "both"])
def test_dtypes(kernels, dtype, tokens, kind):
    inputs = heads(kernels, 1, queries=tokens, size=24, dtype=dtype)
    assert_parity("attention", **inputs, **biases(kernels, kind, tokens), dropout_p=0.1)
    assert tsfast.attention(**inputs).dtype == dtype


@pytest.mark.parametrize("tokens", [30, 60])
def test_the_larger_single_tiles_of_half_types(triton, tokens):
    inputs = heads(triton, 3, queries=tokens, dtype=torch.float16)
    assert_parity("attention", **inputs, **biases(triton, "relative", tokens), dropout_p=0.1)


@given(st.data())
def test_any_combination(kernels, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    most = 70 if kernels.interpreted else 220
    batch, count = draw(1, 2, 3), draw(1, 2)
    queries, keys = data.draw(st.integers(2, most)), data.draw(st.integers(3, most))
    inputs = heads(kernels, batch, count, queries, keys, draw(3, 16, 33, 70), draw(2, 16, 40))
    shape = [draw(1, size) for size in (batch, count, queries)] + [keys]
    masks = {
        "bool": kernels.rand(*shape, grad=False) > 0.3,
        "float": kernels.leaf(torch.randn(shape).masked_fill(torch.rand(shape) < 0.2, -torch.inf)),
    }
    enhancements = {
        "enhance_bias": kernels.randn(draw(1, count), draw(1, queries), draw(1, keys)),
        "enhance_rel_bias": kernels.randn(draw(1, count), draw(1, 5, 301)),
    }
    if form := draw(None, *enhancements):
        inputs[form] = enhancements[form]
    assert_parity(
        "attention",
        **inputs,
        attn_mask=masks.get(draw(None, *masks)),
        rel_bias=draw(None, kernels.randn(draw(1, count), draw(5, 31, 501))),
        dropout_p=draw(0.0, 0.3),
        is_causal=draw(False, True),
        q_offset=draw(0, 2, keys // 2),
        scale=draw(None, 0.1),
    )


@pytest.mark.parametrize("causal", [False, True])
def test_equals_sdpa_without_biases(backend, causal):
    inputs = heads(backend, queries=33, keys=50, value_size=8)
    mask = None if causal else backend.rand(2, 1, 33, 50, grad=False) > 0.5
    expected = F.scaled_dot_product_attention(*inputs.values(), mask, is_causal=causal)
    torch.testing.assert_close(tsfast.attention(*inputs.values(), mask, 0.0, causal), expected)


def test_formula_by_hand(backend):
    q = backend.leaf(torch.zeros(1, 1, 2, 1))
    v = backend.leaf(torch.tensor([1.0, 10.0]).view(1, 1, 2, 1))
    rel_bias = backend.leaf(torch.tensor([[3.0, 1.0, 4.0]]).log())  # at i - j = -1, 0, 1
    enhance_bias = backend.leaf(torch.tensor([[1.0, 2.0], [3.0, 1.0]]).expm1().log())
    weights = torch.tensor([[(1 / 4 + 1) / 4, (3 / 4 + 2) / 4], [(4 / 5 + 3) / 5, (1 / 5 + 1) / 5]])
    terms = {"rel_bias": rel_bias, "enhance_bias": enhance_bias}
    torch.testing.assert_close(tsfast.attention_weights(q, q, **terms)[0, 0].cpu(), weights)
    out = tsfast.attention(q, q, v, **terms)
    torch.testing.assert_close(out.flatten().cpu(), weights @ torch.tensor([1.0, 10.0]))


@pytest.mark.parametrize("tokens", [15, 16, 17, 47, 48, 49, 95, 97, 127, 128, 129, 145, 193, 289])
def test_lengths_around_blocks(kernels, tokens):
    inputs = heads(kernels, 1, 1, tokens, size=8)
    assert_parity("attention", **inputs, **biases(kernels, "tables", tokens, 1))


@pytest.mark.parametrize("queries", [1, 8, 9, 56])
@pytest.mark.parametrize("keys", [3, 7, 203])
def test_queries_around_the_few_that_run_along_the_head(numba, queries, keys):
    inputs = heads(numba, 3, 2, queries, keys, 40, 21) | biases(numba, "tables", keys)
    assert_parity("attention", **inputs, dropout_p=0.1, is_causal=True, q_offset=keys - queries)


@pytest.mark.parametrize("size", [1, 4, 8, 24, 40, 128, 256])
def test_head_sizes(kernels, size):
    assert_parity("attention", **heads(kernels, 1, size=size), **biases(kernels, "both", 20))


@pytest.mark.parametrize(
    "sizes", [(0, 2, 3, 3), (2, 0, 3, 3), (2, 2, 0, 3), (2, 2, 3, 0), (1, 1, 1, 1), (3, 1, 1, 99)]
)
def test_empty_and_single(kernels, sizes):
    assert_parity("attention", **heads(kernels, *sizes), rel_bias=kernels.randn(1, 5))


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("offset", [-200, -3, 0, 5, 200])
def test_causal_offsets(kernels, tokens, offset):
    inputs = heads(kernels, 1, queries=tokens) | {"enhance_bias": kernels.randn(tokens, tokens)}
    assert_parity("attention", **inputs, is_causal=True, q_offset=offset)


def test_offset_selects_rows(backend):
    q, k, v = heads(backend, queries=30).values()
    terms = {"is_causal": True, **biases(backend, "tables", 30)}
    whole = tsfast.attention(q, k, v, **terms)
    part = tsfast.attention(q[:, :, 21:25], k, v, q_offset=21, **terms)
    torch.testing.assert_close(part, whole[:, :, 21:25])


def test_a_table_of_one_entry_changes_nothing(kernels):
    inputs, bias = heads(kernels, queries=40), kernels.randn(2, 1)
    results = evaluate(tsfast.attention, inputs | {"rel_bias": bias})
    torch.testing.assert_close(results["output"], tsfast.attention(**inputs))
    assert results["gradient of rel_bias"].abs().max() < 1e-4


@pytest.mark.parametrize("blocked", [False, -torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("kind", ["none", "both"])
def test_masked_rows_and_first_tiles(backend, blocked, kind):
    mask = torch.full((150, 150), True if blocked is False else 0.0)
    mask[5] = mask[:, :130] = blocked
    inputs = heads(backend, 1, queries=150) | biases(backend, kind, 150)
    inputs["attn_mask"] = backend.leaf(mask, grad=False)
    results = evaluate(tsfast.attention, inputs)
    assert all(value.isfinite().all() for value in results.values())
    assert not results["output"][:, :, 5].any()
    assert not results["gradient of q"][:, :, 5].any()
    assert not results["gradient of v"][:, :, :130].any()
    assert_parity("attention", **inputs)


def test_half_mask_blocks_at_its_own_minimum(kernels):
    mask = torch.zeros(20, 20, dtype=torch.float16)
    mask[3] = torch.finfo(torch.float16).min
    out = tsfast.attention(**heads(kernels, dtype=torch.float16), attn_mask=kernels.leaf(mask))
    assert not out[:, :, 3].any()


def test_large_finite_mask_does_not_block(kernels):
    mask = kernels.leaf(torch.full((20, 20), -1e9), grad=False)
    inputs = heads(kernels)
    torch.testing.assert_close(
        evaluate(tsfast.attention, inputs | {"attn_mask": mask})["gradient of v"],
        evaluate(tsfast.reference.attention, inputs | {"attn_mask": mask})["gradient of v"],
    )


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("blocking", ["padding", "full mask", "causal"])
def test_nan_at_padded_keys(backend, tokens, blocking):
    inputs = heads(backend, 2, 1, tokens - 3, tokens) | {"enhance_rel_bias": backend.randn(1, 5)}
    real = torch.arange(tokens, device=backend.device) < tokens - 3
    if blocking == "causal":
        inputs["is_causal"] = True
    else:
        inputs["attn_mask"] = real if blocking == "padding" else real.repeat(tokens - 3, 1)
    spoilt = {name: backend.leaf(inputs[name].where(real[:, None], torch.nan)) for name in "kv"}
    clean = evaluate(tsfast.attention, inputs)
    torch.testing.assert_close(evaluate(tsfast.attention, inputs | spoilt), clean, rtol=0, atol=0)


@pytest.mark.parametrize("name", "qkv")
def test_nan_stays_in_its_sample(backend, name):
    inputs = heads(backend, 4, 1, 7)
    clean = evaluate(tsfast.attention, inputs)
    inputs[name].detach()[1, 0, 2, 3] = torch.nan
    results = evaluate(tsfast.attention, inputs)
    assert results["output"][1].isnan().any()
    for key, value in results.items():
        assert torch.equal(value[[0, 2, 3]], clean[key][[0, 2, 3]]), key


@pytest.mark.parametrize("tokens", LENGTHS)
def test_blocked_keys_get_no_enhancement(backend, tokens):
    q, k, _ = heads(backend, 1, 1, tokens).values()
    identity = torch.eye(tokens, device=backend.device)[None, None]
    zeros = torch.zeros(tokens, tokens, device=backend.device)
    weights = tsfast.attention(q, k, identity, is_causal=True, enhance_bias=zeros)[0, 0]
    assert not weights.triu(1).any()
    torch.testing.assert_close(weights.sum(1), torch.ones_like(weights[0]))


@pytest.mark.parametrize("tokens", [20, 150])
def test_extreme_values(kernels, tokens):
    inputs = heads(kernels, 1, queries=tokens)
    inputs["enhance_bias"] = kernels.leaf(torch.randn(tokens, tokens).sign() * 100)
    inputs["attn_mask"] = kernels.leaf(torch.randn(tokens, tokens).sign() * 10_000)
    assert all(value.isfinite().all() for value in evaluate(tsfast.attention, inputs).values())
    assert_parity("attention", **inputs)


@pytest.mark.parametrize("tokens", [20, 150])
def test_strided_inputs_and_expanded_gradient(kernels, tokens):
    def strided(attend):
        def run(qkv, values, mask, table):
            q, k, _ = qkv.permute(2, 0, 3, 1, 4)
            k = k[:, :1].expand_as(q)
            return attend(q, k, values.mT[..., ::2], mask.T, rel_bias=table.T).sum()

        return run

    assert_parity(
        strided(tsfast.attention),
        strided(tsfast.reference.attention),
        qkv=kernels.randn(1, tokens, 3, 2, 12),
        values=kernels.randn(1, 2, 10, tokens),
        mask=kernels.randn(tokens, tokens),
        table=kernels.randn(9, 2),
    )


def test_packed_qkv(kernels):
    assert_parity(
        lambda qkv, bias: packed_attention(qkv, Options(rel_bias=bias, dropout_p=0.1)),
        lambda qkv, bias: tsfast.reference.attention(
            *qkv.permute(2, 0, 3, 1, 4), rel_bias=bias, dropout_p=0.1
        ),
        qkv=kernels.randn(2, 19, 3, 2, 8),
        bias=kernels.randn(2, 9),
    )


@pytest.mark.parametrize("tokens", [20, 150])
@pytest.mark.parametrize("name", ["q", "k", "v", "rel_bias", "enhance_bias", "attn_mask"])
def test_one_gradient_alone(kernels, tokens, name):
    inputs = heads(kernels, 1, queries=tokens) | biases(kernels, "both", tokens)
    inputs["attn_mask"] = kernels.randn(tokens)
    assert_parity("attention", **{key: x.requires_grad_(key == name) for key, x in inputs.items()})


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("sizes", [(1, 1, 300), (5, 3, 100)])
def test_any_number_of_threads(numba, threads, sizes):
    torch.set_num_threads(threads)
    _, count, tokens = sizes
    inputs = heads(numba, *sizes, size=64) | biases(numba, "both", tokens, count)
    inputs |= {"attn_mask": numba.randn(sizes[0], 1, 1, tokens), "dropout_p": 0.1}
    assert_parity("attention", **inputs)
    assert_same_bits(tsfast.attention, **inputs)


@pytest.mark.parametrize("kind", ["both", "tables"])
def test_same_bits_when_programs_share_a_gradient(triton, kind):
    batch = 19 if triton.interpreted else 2000
    inputs = heads(triton, batch, queries=14) | biases(triton, kind, 14)
    assert_parity("attention", **inputs)
    assert_same_bits(tsfast.attention, **inputs, dropout_p=0.1)


@pytest.mark.parametrize("shape", [(64, 16), (32, 64), (128, 32)])
def test_other_tiles(triton, shape):
    from tsfast_kernels.gpu import tiles

    with tiles.override(lambda key, tile: tile._replace(rows=shape[0], columns=shape[1])):
        inputs = heads(triton, 1, queries=150) | biases(triton, "tables", 150)
        assert_parity("attention", **inputs, is_causal=True, q_offset=9)


def test_wide_heads_on_long_rows(kernels):
    inputs = heads(kernels, 1, 1, 20, 45, size=150, value_size=70)
    assert_parity("attention", **inputs, **biases(kernels, "tables", 45, 1), dropout_p=0.1)


@pytest.mark.parametrize("tokens", [20, 70])
def test_huge_scores_stay_finite(kernels, tokens):
    inputs = heads(kernels, 1, 1, tokens)
    inputs |= {name: kernels.leaf(1e6 * inputs[name]) for name in "qk"}
    results = evaluate(tsfast.attention, inputs)
    assert all(value.isfinite().all() for value in results.values())
    torch.testing.assert_close(results["output"], tsfast.reference.attention(**inputs))


def test_a_float_mask_gets_no_gradient_where_causality_leaves_no_key(kernels):
    inputs = heads(kernels, 1, 1, 70) | {"attn_mask": kernels.randn(70, 70)}
    results = evaluate(tsfast.attention, inputs | {"is_causal": True, "q_offset": -5})
    assert not results["gradient of attn_mask"].triu(-4).any()


@pytest.mark.parametrize("tokens", [3, 70])
def test_a_query_with_one_key_has_no_gradient(triton, tokens):
    segments = triton.leaf(torch.arange(tokens).repeat(3, 1))
    inputs = heads(triton, 3, 1, tokens) | {"segments": segments, "rel_bias": triton.randn(1, 5)}
    results = evaluate(tsfast.attention, inputs | {"dropout_p": 0.1})
    assert not any(results[f"gradient of {name}"].any() for name in ("q", "k", "rel_bias"))


def test_offsets_past_two_to_the_31(kernels):
    torch.use_deterministic_algorithms(False)  # or the untouched pages would be filled
    memory = torch.empty(2**31 + 4096, device=kernels.device)
    for strides in [(2**31, 0, 8, 1), (32, 0, 2**30, 1)]:
        q = memory.as_strided((2, 1, 3, 8), strides).copy_(torch.randn(2, 1, 3, 8))
        assert_parity("attention", q=q.requires_grad_(), k=q.detach(), v=q.detach())


def test_70000_short_series(kernels):
    if kernels.interpreted:
        pytest.skip("too slow to interpret; every launch has a one-dimensional grid")
    inputs = heads(kernels, 70_000, 1, 7, size=4)
    assert_parity("attention", **inputs, enhance_bias=kernels.randn(7, 7))


def test_no_tensor_of_all_scores(kernels):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            sizes.extend(x.untyped_storage().nbytes() for x in tensors)
            return result

    tokens = 200 if kernels.interpreted else 2000
    inputs = heads(kernels, 1, queries=tokens, size=8) | biases(kernels, "tables", tokens)
    torch.set_num_threads(2)
    with Sizes():
        tsfast.attention(**inputs, dropout_p=0.1).sum().backward()
    assert 0 < max(sizes) < tokens * tokens


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 3, 4)}, "q must be of shape"),
        ({"q": [1.0]}, "q must be a tensor"),
        ({"k": torch.zeros(1, 2, 3, 5)}, "k must be of shape"),
        ({"v": torch.zeros(1, 2, 9, 4)}, "v must be of shape"),
        ({"v": torch.zeros(1, 2, 3, 4).half()}, "v must be of q's dtype"),
        ({"k": torch.zeros(1, 2, 3, 4, device="meta")}, "k must be on cpu"),
        ({"attn_mask": torch.zeros(3, 4)}, "attn_mask must be broadcastable"),
        ({"attn_mask": torch.zeros(3, 3, dtype=torch.int64)}, "attn_mask must be a bool or"),
        ({"rel_bias": torch.zeros(2, 4)}, "rel_bias must be of shape"),
        ({"enhance_rel_bias": torch.zeros(3, 5)}, "enhance_rel_bias must be of shape"),
        ({"enhance_bias": torch.zeros(1, 2, 3, 3)}, "enhance_bias must be broadcastable"),
        ({"enhance_bias": torch.zeros(3, 3), "enhance_rel_bias": torch.zeros(1, 1)}, "not both"),
        ({"dropout_p": 1.5}, "dropout_p must be between"),
        ({"dropout_p": float("nan")}, "dropout_p must be between"),
        ({"q_offset": 0.5}, "q_offset must be an integer"),
        ({"is_causal": 0.1}, "is_causal must be"),
        ({"scale": float("inf")}, "scale must be finite"),
    ],
)
def test_errors_name_the_argument(change, message):
    with pytest.raises(ValueError, match=message):
        tsfast.attention(**(dict.fromkeys("qkv", torch.zeros(1, 2, 3, 4)) | change))
