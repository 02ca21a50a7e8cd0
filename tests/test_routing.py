"""Routing changes the speed and nothing else: odd tensors, and both sides of each threshold."""

import copy
import types

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import tsfast
from tsfast.diagnostics.parity import as_tuple, evaluate
from tsfast.ops import routing

from .conftest import Backend
from .test_backends import every_op, op_inputs

CPU = Backend("numba")
both_sizes = pytest.mark.parametrize("batch", [1, 24])


def floats(inputs):
    return {k: x for k, x in inputs.items() if isinstance(x, torch.Tensor) and x.requires_grad}


def first_output(op, inputs):
    torch.manual_seed(0)
    return as_tuple(op(**inputs))[0]


def kernels_run(function):
    names = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.update([op.name()] if op.namespace == "tsfast" else [])
            return op(*args, **(kwargs or {}))

    with Record():
        function()
    return {name.removeprefix("tsfast::") for name in names}


@every_op
def test_negated_views_as_inputs_and_gradients(kernels, name):
    op, inputs = op_inputs(kernels, 8)[name]
    leaves = floats(inputs)
    negated = {key: torch._neg_view(-x) for key, x in leaves.items()}
    outcomes = []
    for given, view in (
        (inputs, torch.clone),
        (inputs | negated, torch.clone),
        (inputs, torch._neg_view),
    ):
        out = first_output(op, given)
        grad = torch.ones_like(out) if view is torch.clone else view(-torch.ones_like(out))
        outcomes.append([out, *torch.autograd.grad(out, list(leaves.values()), grad)])
    torch.testing.assert_close(outcomes[1], outcomes[0])
    torch.testing.assert_close(outcomes[2], outcomes[0])


@every_op
def test_gradients_without_memory(numba, name):
    op, inputs = op_inputs(numba, 8)[name]
    grads = torch.autograd.grad(first_output(op, inputs).sgn().sum(), list(floats(inputs).values()))
    assert not any(grad.any() for grad in grads)


@every_op
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}])
def test_make_fx_records_the_kernel(numba, name, options):
    op, inputs = op_inputs(numba, 8)[name]
    other = op_inputs(numba, 8)[name][1]
    keys = [key for key, x in inputs.items() if isinstance(x, torch.Tensor)]
    graph = make_fx(lambda *xs: op(**inputs | dict(zip(keys, xs, strict=True))), **options)(
        *(inputs[key] for key in keys)
    )
    replayed = first_output(lambda **given: graph(*(given[key] for key in keys)), other)
    torch.testing.assert_close(replayed, first_output(op, other))


@every_op
def test_fake_tensors_in_both_passes(numba, name):
    op, inputs = op_inputs(numba, 8)[name]
    with FakeTensorMode() as mode:
        fakes = {
            k: mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for k, x in inputs.items()
        }
        out = as_tuple(op(**fakes))[0]
        grads = torch.autograd.grad(out.sum(), list(floats(fakes).values()))
    assert out.shape == first_output(op, inputs).shape
    assert [grad.shape for grad in grads] == [x.shape for x in floats(inputs).values()]


@pytest.mark.parametrize("name", ["ema", "attention", "patch_embed", "gated", "add_norm"])
def test_a_subclass_in_any_place_gets_the_formula(name):
    op, inputs = op_inputs(CPU, 8)[name]
    inputs |= {key: 0.0 for key in ("p", "dropout_p") if key in inputs}
    for key, x in floats(inputs).items():
        given = inputs | {key: TwoTensor(x.detach(), x.detach())}
        torch.testing.assert_close(first_output(op, given).b, first_output(op, inputs))
        with tsfast.use_backend("numba"), pytest.raises(ValueError, match="got a TwoTensor"):
            op(**given)


@every_op
def test_gradients_that_no_kernel_gives(name):
    """The forward pass runs on the kernel, and the backward pass on the formula."""
    op, inputs = op_inputs(CPU, 8)[name]
    leaves, outcomes = list(floats(inputs).values()), []
    for backend in ("numba", "reference"):
        with tsfast.use_backend(backend):
            out = first_output(op, inputs)
        rows = torch.stack([torch.ones_like(out), out.detach()])
        batched = torch.autograd.grad(out, leaves, rows, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        penalty = sum(grad.square().sum() for grad in first)
        outcomes.append([*batched, *torch.autograd.grad(penalty, leaves, materialize_grads=True)])
    for got, expected in zip(*outcomes, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def pair(width=64, heads=4, **options):
    layer = nn.TransformerEncoderLayer(width, heads, 32, 0.0, batch_first=True, **options)
    return tsfast.convert(copy.deepcopy(layer)), layer


def halve(module, args, out):
    return out / 2 if type(module) is nn.Linear else None


EDITS = {
    "a hook": lambda layer: layer.linear2.register_forward_hook(halve),
    "a global hook": lambda _: nn.modules.module.register_module_forward_hook(halve),
    "attention maps": lambda layer: layer.self_attn.register_forward_pre_hook(
        lambda _, args, options: (args, options | {"need_weights": True}), with_kwargs=True
    ),
    "_sa_block": lambda layer: setattr(layer, "_sa_block", lambda x, *_, **__: x.flip(1)),
    "_ff_block": lambda layer: setattr(layer, "_ff_block", torch.tanh),
    "a part's forward": lambda layer: setattr(layer.dropout1, "forward", torch.tanh),
    "another attention": lambda layer: setattr(
        layer, "self_attn", nn.MultiheadAttention(64, 2, batch_first=True)
    ),
    "another norm": lambda layer: setattr(layer, "norm1", nn.LayerNorm((40, 64))),
    "no affine norm": lambda layer: setattr(
        layer, "norm2", nn.LayerNorm(64, elementwise_affine=False)
    ),
    "pruning": lambda layer: prune.l1_unstructured(layer.linear1, "weight", 0.5),
}


@both_sizes
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_acts_as_in_torch(batch, edit):
    x, outcomes = CPU.randn(batch, 40, 64), []
    for layer in pair():
        torch.manual_seed(0)
        handle = edit(layer)
        outcomes.append(evaluate(lambda x, layer=layer: layer(x), {"x": x}))
        if hasattr(handle, "remove"):
            handle.remove()
    torch.testing.assert_close(*outcomes, rtol=0, atol=2e-5)


@both_sizes
@pytest.mark.parametrize(
    ("kind", "method"), [(nn.TransformerEncoderLayer, "_ff_block"), (nn.Dropout, "forward")]
)
def test_a_patch_on_a_class_acts_as_in_torch(monkeypatch, batch, kind, method):
    (ours, theirs), x = pair(), torch.randn(batch, 40, 64)
    monkeypatch.setattr(kind, method, lambda self, x: x.tanh())
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=2e-5)


def test_a_subclass_keeps_its_own_blocks():
    class Silent(tsfast.nn.TransformerEncoderLayer):
        _sa_block = _ff_block = lambda self, x, *_, **__: 0 * x

    layer, x = Silent(8, 2), torch.randn(5, 8)
    torch.testing.assert_close(layer(x), layer.norm2(layer.norm1(x)))


def gradient_penalty(layer, x):
    (grad,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


USES = {
    "grad": lambda layer, x: torch.func.grad(lambda x: layer(x).sin().sum())(x),
    "vmap": lambda layer, x: torch.func.vmap(layer)(torch.stack([x, -x])),
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x.cos(),)),
    "penalty": gradient_penalty,
    "masked penalty": lambda layer, x: gradient_penalty(
        lambda x: layer(x, torch.eye(40, dtype=torch.bool)), x
    ),
    "fx": lambda layer, x: torch.fx.symbolic_trace(nn.Sequential(layer))(x),
}


@both_sizes
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_torchs_tools_work_at_every_size(batch, use):
    (ours, theirs), x = pair(), CPU.randn(batch, 40, 64)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = use(theirs, x)
    torch.testing.assert_close(use(ours, x), expected, rtol=1e-4, atol=1e-4)


@both_sizes
@pytest.mark.parametrize("biases", [{}, {"max_distance": 2}])
def test_heads_wider_than_the_kernels(batch, biases):
    (ours, theirs), x = pair(512, 1), torch.randn(batch, 9, 512)
    torch.testing.assert_close(tsfast.convert(ours, **biases)(x), theirs(x), rtol=0, atol=2e-5)


@both_sizes
@pytest.mark.parametrize("training", [False, True])
def test_nan_at_padded_keys_stays_there(batch, training):
    layer, x = pair()[0].train(training), torch.randn(batch, 40, 64)
    padding = (torch.arange(40) >= 30).expand(batch, -1)
    with torch.set_grad_enabled(training):
        out = layer(x.masked_fill(padding[..., None], torch.nan), None, padding)
        torch.testing.assert_close(out[:, :30], layer(x[:, :30]), rtol=0, atol=2e-5)


def test_a_forced_back_end_names_its_limit(kernels):
    q = kernels.randn(1, 1, 2, 257)
    with pytest.raises(ValueError, match="head size of at most 256; got 257"):
        tsfast.attention(q, q, q)
    with tsfast.use_backend("auto"):
        torch.testing.assert_close(tsfast.attention(q, q, q), tsfast.reference.attention(q, q, q))


def test_torchscript():
    (ours, theirs), x = pair(), torch.randn(2, 5, 64)
    torch.testing.assert_close(torch.jit.script(ours)(x), theirs(x))
    assert type(ours.self_attn) is tsfast.nn.MultiheadAttention
    with pytest.raises(RuntimeError, match=r"learned biases or window; use torch\.export"):
        torch.jit.script(tsfast.convert(ours, max_distance=2))


def as_replica(attention, name):
    """As DataParallel and FSDP leave it: a plain attribute."""
    bias = getattr(attention, name)
    delattr(attention, name)
    setattr(attention, name, bias * 1)


@pytest.mark.parametrize("name", ["rel_bias", "enhance_bias", "enhance_rel_bias"])
@pytest.mark.parametrize(
    "wrap",
    [
        as_replica,
        prune.identity,
        lambda module, name: parametrize.register_parametrization(module, name, nn.Identity()),
    ],
)
def test_biases_that_are_no_longer_parameters(name, wrap):
    enhance = 9 if name == "enhance_bias" else "relative"
    layer = tsfast.nn.TransformerEncoderLayer(16, 2, 32, 0.0, max_distance=4, enhance=enhance)
    bias, x = nn.init.normal_(getattr(layer.self_attn, name), std=3), torch.randn(9, 2, 16)
    expected = evaluate(lambda bias: layer(x), {"bias": bias})
    wrap(layer.self_attn, name)
    torch.testing.assert_close(evaluate(lambda bias: layer(x), {"bias": bias}), expected)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_forced_back_end_runs_its_kernels(kernels, dropout):
    x = kernels.randn(3, 1, 8)
    attention = tsfast.nn.MultiheadAttention(8, 2, dropout).to(kernels.device)
    assert "attention" in kernels_run(lambda: attention(x, x, x))
    layer = tsfast.nn.TransformerEncoderLayer(8, 2, 8, dropout, batch_first=True).to(kernels.device)
    with torch.no_grad():
        names = kernels_run(lambda: layer.eval()(x))
    assert names >= {"attention", "dense" if kernels.name == "numba" else "dropout_add_norm"}


@pytest.mark.parametrize(("version", "backend"), [((7, 5), "reference"), ((8, 0), "triton")])
def test_older_gpus_get_torchs_ops(monkeypatch, version, backend):
    card = types.SimpleNamespace(major=version[0], minor=version[1])
    x = types.SimpleNamespace(dtype=torch.float32, is_cpu=False, is_cuda=True, device="card")
    monkeypatch.setattr(routing.compat, "is_foreign", lambda _: False)
    monkeypatch.setattr(routing, "_HAS_TRITON", True)
    monkeypatch.setattr(routing, "_gpus_with_kernels", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert routing.backend_for(x) == backend


@pytest.mark.parametrize("centres", [True, False])
def test_norms_return_fp32_under_a_gpus_autocast(monkeypatch, centres):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: device == "cuda")
    with FakeTensorMode():
        x, weight = (
            torch.empty(4, 8, dtype=torch.bfloat16, device="cuda"),
            torch.empty(8, device="cuda"),
        )
        out = tsfast.ops.encoder.dropout_add_norm(x, x, weight, None, 0.0, 1e-5, centres)
    assert out.dtype == torch.float32
