"""Each of these fails when torch moves a private name that tsfast relies on."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import tsfast
from tsfast.ops import compat

X = torch.ones(3)


def seen_inside(wrap, question):
    answers = []
    wrap(lambda x: answers.append(question()) or x.sum())(X)
    return answers == [True] and not question()


def test_transforms():
    assert seen_inside(torch.func.vmap, compat.is_transforming)
    assert seen_inside(torch.func.grad, compat.is_transforming)
    with forward_ad.dual_level():
        assert compat.is_transforming()


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}])
def test_modes(options):
    assert seen_inside(lambda f: make_fx(f, **options), compat.is_intercepted)
    with torch.device("cpu"):
        assert not compat.is_intercepted()


def test_kinds_of_tensors():
    fake, pair = FakeTensorMode().from_tensor(X), TwoTensor(X, X)
    odd = [torch._neg_view(X), torch._efficientzerotensor(3), fake, pair]
    assert [compat.is_plain(x) for x in (X, nn.Parameter(X), *odd)] == [True] * 2 + [False] * 4
    assert [compat.is_foreign(x) for x in (X, *odd)] == [False] * 4 + [True]


def test_bare_apply_and_batched_gradients():
    batched = []

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(
            lambda ctx, grad: batched.append(compat.is_batched(grad)) or 2 * grad
        )

    x = X.clone().requires_grad_()
    for grad in (X, torch.eye(3)):
        y = compat.bare_apply(Twice)(x)
        assert torch.equal(
            torch.autograd.grad(y, x, grad, is_grads_batched=grad.ndim == 2)[0], 2 * grad
        )
    assert batched == [False, True]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    layer = nn.Identity()
    assert not compat.hooks_of(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert compat.hooks_of(layer) == [print]
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert compat.has_global_hooks()
    assert not compat.has_global_hooks()


def test_autocast_and_assertions():
    with torch.autocast("cpu"):
        assert compat.any_autocast()
    assert not compat.any_autocast()
    with pytest.raises(RuntimeError, match="the rule"):
        compat.assert_on_device(torch.tensor(False), "the rule")


def test_no_other_module_calls_into_torchs_private_names():
    root = Path(tsfast.__file__).parent
    users = [
        path for path in root.rglob("*.py") if re.search(r"\btorch\._[a-zA-Z]", path.read_text())
    ]
    assert users == [root / "ops" / "compat.py"]
