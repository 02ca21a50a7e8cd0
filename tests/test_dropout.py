import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tsfast
from tsfast.diagnostics.parity import evaluate
from tsfast.reference.dropout import draw_seed, dropout_mask


def recovered_mask(on, shape, p):
    """With equal weights and the identity as values, the output is the mask."""
    batch, heads, queries, keys = shape
    q, k = (torch.zeros(batch, heads, n, 4, device=on.device) for n in (queries, keys))
    identity = torch.eye(keys, device=on.device).expand(batch, heads, keys, keys)
    return tsfast.attention(q, k, identity, dropout_p=p) > 0


@pytest.mark.parametrize("shape", [(5, 2, 7, 7), (2, 2, 50, 40), (1, 2, 70, 150)])
def test_gradients_follow_the_recovered_mask(backend, shape):
    batch, heads, queries, keys = shape
    torch.manual_seed(0)  # as `evaluate` does
    mask = recovered_mask(backend, shape, 0.3)
    inputs = {
        "q": backend.randn(batch, heads, queries, 8),
        "k": backend.randn(batch, heads, keys, 8),
        "v": backend.randn(batch, heads, keys, 8),
        "rel_bias": backend.randn(heads, 9),
        "enhance_bias": backend.randn(queries, keys),
    }

    def by_hand(v, **others):
        return (tsfast.attention_weights(**others) * mask / 0.7) @ v

    results = evaluate(tsfast.attention, inputs | {"dropout_p": 0.3})
    torch.testing.assert_close(results, evaluate(by_hand, inputs))


def test_every_back_end_draws_the_reference_mask(backend):
    shape = (2, 3, 33, 70)
    torch.manual_seed(5)
    expected = dropout_mask(shape, 0.4, draw_seed(0.4, torch.device(backend.device)))
    torch.manual_seed(5)
    assert torch.equal(recovered_mask(backend, shape, 0.4), expected)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_rate_and_independence(numba, p):
    first, second = (recovered_mask(numba, (8, 4, 256, 256), p).double() for _ in range(2))
    z, z_next = ((mask - (1 - p)) / (p * (1 - p)) ** 0.5 for mask in (first, second))

    def sigmas(x, dims=(0, 1, 2, 3)):
        total = x.sum(dims)
        return total.abs().max() / (x.numel() / total.numel()) ** 0.5

    assert sigmas(z) < 4.5
    for dims in [(1, 2, 3), (0, 2, 3), (0, 1, 3), (0, 1, 2)]:
        assert sigmas(z, dims) < 4.5
    assert sigmas(z * z_next) < 4.5
    for dim, lag in [(0, 1), (1, 1), (2, 1), (2, 16), (3, 1), (3, 2), (3, 16)]:
        assert sigmas(z * z.roll(lag, dim)) < 4.5
    # A mask that is a function of a row key and a column key could tie the corners of rectangles.
    assert sigmas(z * z.roll(1, 2) * z.roll(1, 3) * z.roll((1, 1), (2, 3))) < 4.5
    rows = z.flatten(0, 2)[:1024]
    overlaps = (rows @ rows.T / 16)[torch.ones(1024, 1024).triu(1) > 0]
    assert overlaps.std().item() == pytest.approx(1, abs=0.05)


def test_new_mask_each_call_and_seed_repeats(backend):
    torch.manual_seed(3)
    first, second = (recovered_mask(backend, (1, 1, 20, 20), 0.5) for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(recovered_mask(backend, (1, 1, 20, 20), 0.5), first)
    assert not torch.equal(first, second)


def test_dropping_everything(backend):
    q = backend.randn(1, 1, 5, 4)
    results = evaluate(tsfast.attention, {"q": q, "k": q, "v": q, "dropout_p": 1.0})
    assert not any(value.any() for value in results.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(backend, reentrant):
    def attend(x):
        return tsfast.attention(x, x, x, dropout_p=0.5).square()

    grads = []
    start = backend.randn(1, 2, 20, 8)
    for function in (attend, lambda x: checkpoint(attend, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        function(x := backend.leaf(start)).sum().backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


def test_compiled_masks_are_new_repeatable_and_used_backward(kernels):
    identity = kernels.leaf(torch.eye(20)[None, None])
    q = kernels.leaf(torch.zeros(1, 1, 20, 4), grad=False)
    attend = torch.compile(lambda v: tsfast.attention(q, q, v, dropout_p=0.5), fullgraph=True)
    torch.manual_seed(2)
    first, second = attend(identity), attend(identity)
    torch.manual_seed(2)
    assert torch.equal(attend(identity), first)
    assert not torch.equal(first, second)
    (grad,) = torch.autograd.grad(first, identity, identity.detach())
    torch.testing.assert_close(grad, first.mT)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graph_replays_draw_new_masks(triton):
    recovered_mask(triton, (1, 1, 32, 32), 0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask = recovered_mask(triton, (1, 1, 32, 32), 0.5)
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert not torch.equal(first, mask)
