"""Every private part of torch that tsfast relies on. `tests/test_compat.py` pins each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules

PLAIN_TYPES = (Tensor, nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch

any_autocast = torch._C._is_any_autocast_enabled
# Fails the process later, without making the host wait for the condition.
assert_on_device = torch._assert_async


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a dispatch mode, such as that of `make_fx` or of fake tensors, expects each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or (
        torch._C._is_torch_function_mode_enabled()
        and torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_plain(x: Tensor) -> bool:
    """Whether the values of `x` are the numbers at its address."""
    return type(x) in PLAIN_TYPES and not (x.is_neg() or x._is_zerotensor())


def is_foreign(x: Tensor) -> bool:
    """Whether `x` implements torch's ops itself, as a DTensor does, and so knows none of ours."""
    overrides = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return overrides and not isinstance(x, FakeTensor | FunctionalTensor)


def is_batched(grad: Tensor) -> bool:
    """Whether it is a gradient of `torch.autograd.grad(..., is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the wrapper that only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply


def has_global_hooks() -> bool:
    return bool(
        _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run when the module is called, or its gradient is taken."""
    forward, before = module._forward_hooks, module._forward_pre_hooks
    backward, before_backward = module._backward_hooks, module._backward_pre_hooks
    if not (forward or before or backward or before_backward):
        return []
    return [*forward.values(), *before.values(), *backward.values(), *before_backward.values()]
