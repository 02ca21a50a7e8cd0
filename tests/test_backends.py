"""Choosing a back end, and what torch's machinery expects of every op."""

import concurrent.futures
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tsfast
from tsfast.diagnostics.parity import evaluate
from tsfast.ops import block, encoder, gated, routing


def feed_forward(x, up, down):
    weights = block.FeedForward(block.Linear(up), block.Linear(down), block.Norm(up[0], up[1]))
    return block.feed_forward_sublayer(x, weights, block.Spec(1, hidden_dropout=0.1))


def op_inputs(on, n=20):
    """Each op with inputs whose sizes depend on `n`."""
    rows, x = n // 4, on.randn(n // 4, 3 * n)
    keep, hide = tsfast.sample_mask(rows, n, device=on.device)
    qkv = {name: on.randn(rows, 2, n, 8) for name in "qkv"}
    biases = {"rel_bias": on.randn(2, 5), "enhance_bias": on.randn(n, n), "attn_mask": on.randn(n)}
    layer = {"weight": on.randn(6, 3), "bias": on.randn(6), "pos": on.randn(n, 6)}
    norm = {
        "x": on.randn(n, 6),
        "residual": on.randn(n, 6),
        "weight": on.randn(6),
        "bias": on.randn(6),
    }
    gate = {"gate": on.randn(1, 3, 6), "weight": on.randn(6), "pos": on.randn(1, n, 6)}
    return {
        "ema": (tsfast.ema, {"x": x, "alpha": on.rand(rows, 1), "initial": on.randn(rows)}),
        "attention": (tsfast.attention, qkv | biases | {"is_causal": True, "dropout_p": 0.1}),
        "patchify": (tsfast.patchify, {"x": x, "patch_len": 3, "hide": hide}),
        "patch_embed": (tsfast.patch_embed, {"x": x, **layer, "keep": keep}),
        "patch_loss": (tsfast.patch_loss, {"pred": on.randn(*hide.shape, 3), "x": x, "hide": hide}),
        "gated": (gated.gated_embedding, {"sources": on.randn(rows, n, 2), **gate}),
        "activation": (encoder.activation_dropout, {"x": x, "p": 0.1, "activation": "gelu"}),
        "add_norm": (encoder.dropout_add_norm, norm | {"p": 0.1, "eps": 1e-5}),
        "dense": (
            feed_forward,
            {"x": on.randn(n, 6), "up": on.randn(5, 6), "down": on.randn(6, 5)},
        ),
    }


OPS = [
    "ema",
    "attention",
    "patchify",
    "patch_embed",
    "patch_loss",
    "gated",
    "activation",
    "add_norm",
    "dense",
]
every_op = pytest.mark.parametrize("name", OPS)


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )


def test_import_loads_nothing_heavy():
    code = (
        "import sys, tsfast; assert 'torch' not in sys.modules;"
        "tsfast.ema, tsfast.nn, tsfast.models;"
        "print([m for m in ('triton', 'numba', 'pandas', 'matplotlib') if m in sys.modules])"
    )
    assert python(code).stdout.strip() == "[]"


def test_auto_choice():
    assert routing.backend_for(torch.zeros(1)) == "numba"
    assert routing.backend_for(torch.zeros(1).bfloat16()) == "numba"
    assert routing.backend_for(torch.zeros(1).double()) == "reference"
    assert tsfast.ema(torch.zeros(2, 3, device="meta"), 0.5).shape == (2, 3)


def test_a_forced_back_end_never_falls_back(kernels):
    with pytest.raises(ValueError, match=f"the {kernels.name} back end takes float32"):
        tsfast.ema(torch.zeros(3).double(), 0.5)
    with pytest.raises(ValueError, match="on meta"):
        tsfast.ema(torch.zeros(3, device="meta"), 0.5)
    with pytest.raises(ValueError, match="must be one of"), tsfast.use_backend("cuda"):
        pass


@pytest.mark.slow
def test_the_environment_sets_the_default():
    code = "import torch, tsfast; print(tsfast.ema(torch.ones(2, requires_grad=True), 0.5).grad_fn)"
    child = python(code, TSFAST_BACKEND="reference")
    assert child.returncode == 0, child.stderr
    assert child.stdout.startswith("<PermuteBackward")
    assert "TSFAST_BACKEND must be one of" in python(code, TSFAST_BACKEND="fast").stderr
    assert (
        "TRITON_INTERPRET=1" in python(code, TSFAST_BACKEND="triton", TRITON_INTERPRET="0").stderr
    )


@pytest.mark.slow
@every_op
def test_compiles_whole_with_dynamic_shapes(kernels, name):
    torch.compiler.reset()
    compiled = torch.compile(
        op_inputs(kernels)[name][0], backend="aot_eager", fullgraph=True, dynamic=True
    )
    for n, stance in ((28, "default"), (44, "fail_on_recompile")):
        op, inputs = op_inputs(kernels, n)[name]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(evaluate(compiled, inputs), evaluate(op, inputs))


@pytest.mark.slow
@every_op
def test_opcheck(kernels, name):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.extend([(function, args)] * (function.namespace == "tsfast"))
            return function(*args, **(kwargs or {}))

    with Record():
        evaluate(*op_inputs(kernels, 8)[name])
    (forward, args), *_, (backward, backward_args) = calls
    torch.use_deterministic_algorithms(False)
    leaves = [kernels.leaf(x) if isinstance(x, torch.Tensor) else x for x in args]
    assert set(torch.library.opcheck(forward, leaves).values()) == {"SUCCESS"}
    with torch.no_grad():
        checks = ("test_schema", "test_faketensor")
        assert set(torch.library.opcheck(backward, backward_args, test_utils=checks).values()) == {
            "SUCCESS"
        }


@every_op
def test_inference_mode(kernels, name):
    op, inputs = op_inputs(kernels)[name]
    expected = evaluate(op, inputs)["output"]
    inputs = {key: x.detach() if isinstance(x, torch.Tensor) else x for key, x in inputs.items()}
    with torch.inference_mode():
        assert torch.equal(evaluate(op, inputs)["output"], expected)


@every_op
def test_fp32_parameters_under_autocast(backend, name):
    op, inputs = op_inputs(backend)[name]
    expected = evaluate(op, inputs)
    half = {
        key: backend.leaf(inputs[key], torch.float16)
        for key in ("q", "k", "v", "x", "pred")
        if key in inputs
    }

    def under_autocast(**given):
        with torch.autocast(backend.device, torch.float16):
            return op(**given)

    for key, value in evaluate(under_autocast, inputs | half).items():
        assert (value - expected[key]).abs().max() <= 0.01 * expected[key].abs().max(), key
        if key.startswith("gradient"):
            assert value.dtype == (inputs | half)[key.split()[-1]].dtype


@every_op
def test_second_derivatives_are_refused(kernels, name):
    op, inputs = op_inputs(kernels)[name]
    out, (key, first) = op(**inputs), next(iter(inputs.items()))
    with pytest.raises(RuntimeError, match=r"no second derivative.*reference"):
        torch.autograd.grad(
            (out[0] if isinstance(out, tuple) else out).sum(), first, create_graph=True
        )
    with pytest.raises(RuntimeError, match=r"torch\.func.*reference"):
        torch.func.jvp(lambda x: op(**inputs | {key: x}), (first,), (first,))


def test_the_reference_is_twice_differentiable():
    def randn(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    assert torch.autograd.gradgradcheck(
        lambda x, a: tsfast.ema(x, a.sigmoid()), (randn(2, 5), randn(2, 1))
    )
    assert torch.autograd.gradgradcheck(
        lambda q, e: tsfast.attention(q, q, q, is_causal=True, enhance_bias=e),
        (randn(1, 1, 3, 2), randn(3, 3)),
    )
    with tsfast.use_backend("reference"):
        x = torch.randn(3, 5)
        torch.testing.assert_close(
            torch.func.vmap(lambda row: tsfast.ema(row, 0.3))(x), tsfast.ema(x, 0.3)
        )


def test_several_threads(numba):
    torch.set_num_threads(2)
    q = torch.randn(8, 4, 96, 16)
    expected = tsfast.attention(q, q, q)

    def work(name):
        with tsfast.use_backend(name):
            outs = [tsfast.attention(q, q, q) for _ in range(20)]
            return routing.backend_for(q), max((out - expected).abs().max() for out in outs)

    names = ["numba", "reference", "numba", "numba"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found, errors = zip(*pool.map(work, names), strict=True)
    assert list(found) == names
    assert max(errors) < 1e-5
    assert torch.get_num_threads() == 2


@pytest.mark.slow
def test_forked_workers_and_the_thread_count():
    code = """
import os, torch, tsfast
torch.set_num_threads(3)
x = torch.randn(64, 20000)
expected = tsfast.ema(x, 0.3)
assert torch.get_num_threads() == 3
def smooth(_):
    torch.set_num_threads(2)
    return tsfast.ema(x, 0.3).numpy()[-1, -1].item()
loader = torch.utils.data.DataLoader(
    range(4), num_workers=2, collate_fn=smooth, multiprocessing_context="fork"
)
print(list(loader) == [expected[-1, -1].item()] * 4)
"""
    result = python(code)
    assert result.stdout.strip() == "True", result.stderr


@pytest.mark.slow
def test_new_lengths_compile_nothing(numba, monkeypatch):
    def run(n):
        for op, inputs in op_inputs(numba, n).values():
            evaluate(op, inputs)

    run(8)
    monkeypatch.setattr(
        "tsfast_kernels.cpu.runtime.compile_kernel",
        lambda *args, **options: pytest.fail("compiled"),
    )
    torch.set_num_threads(1)
    for n in range(9, 209):
        run(n)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_runs_on_the_tensors_device(triton, name):
    op, inputs = op_inputs(triton)[name]
    moved = {
        key: x.detach().to("cuda:1") if isinstance(x, torch.Tensor) else x
        for key, x in inputs.items()
    }
    options = {key: 0.0 for key in ("p", "dropout_p") if key in inputs}
    expected = evaluate(op, inputs | options)["output"]
    assert torch.equal(evaluate(op, moved | options)["output"], expected.to("cuda:1"))


def test_numpy_integers_count_as_integers(backend):
    def results(whole):
        return (
            tsfast.ema(x, 0.3, dim=whole(2)),
            tsfast.attention(x, x, x, is_causal=True, q_offset=whole(1)),
            tsfast.patchify(x, whole(3), whole(2), align="end"),
            tsfast.patch_embed(x, x[0, 0], stride=whole(2)),
        )

    x = backend.randn(1, 2, 5, 8)
    got, expected = results(np.int64), results(int)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    grads = [torch.autograd.grad(sum(y.sum() for y in own), x) for own in (got, expected)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)
