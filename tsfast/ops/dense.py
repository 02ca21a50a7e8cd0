"""Linear layers fused with the steps around them, for the CPU. GPUs keep their matrix library."""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast_kernels.block import Dense
from tsfast_kernels.dropout import ACTIVATIONS

from ..reference import encoder as reference
from ..reference.dropout import draw_seed
from .bridge import KernelOp, Tensors
from .checks import invalid
from .routing import backend_for, cpu_threads, is_forced, is_small

# Each thread copies the weights, and sums their gradients, by itself. That needs enough rows, and
# more once the weights outgrow the cache.
_CACHED_WEIGHTS, _MOST_COPIED = 2**18, 2**23
_ROWS_A_THREAD, _ROWS_A_THREAD_UNCACHED = 48, 256
_SERIAL_WORK = 2**22  # products that no second thread speeds up
# With fewer numbers in the input and fewer products, torch's ops are done before the launch.
_LEAST_NUMBERS, _LEAST_WORK = 2**14, 2**20
# From so few inputs, making the hidden layer again is quicker than reading it back.
_RECOMPUTED_INPUTS = 32


def _contiguous(args: Dense) -> Dense:
    """The weights may have any strides."""
    vectors = args.up_bias, args.bias, args.residual, args.norm_weight, args.norm_bias
    up_bias, *others = [None if x is None else x.contiguous() for x in vectors]
    return Dense._make(
        (args.x.contiguous(), args.up_weight, up_bias, args.weight, *others, *args[8:])
    )


class _Dense(KernelOp[Dense]):
    family = "dense"

    def allocate(self, args: Dense, backend: str) -> Tensors:
        x, (outputs, inner) = args.x, args.weight.shape
        tokens = x.shape[:-1]
        keeps_before = (
            args.keeps and args.up_weight is not None and x.shape[-1] > _RECOMPUTED_INPUTS
        )
        keeps_total = args.keeps and args.norm_weight is not None
        return (
            x.new_empty(*tokens, outputs),
            x.new_empty((*tokens, inner) if keeps_before else 0),
            x.new_empty((*tokens, outputs) if keeps_total else 0),
        )

    def forward(self, kernels: ModuleType, args: Dense, outputs: Tensors) -> None:
        kernels.forward(_contiguous(args), *outputs)

    def formula(self, args: Dense) -> Tensors:
        x = args.x
        if args.up_weight is not None:
            x = F.linear(x, args.up_weight, args.up_bias)
            x = reference.activate(x, ACTIVATIONS[args.function])
            x = reference.dropped(x, args.hidden_p, args.hidden_seed)
        x = reference.dropped(F.linear(x, args.weight, args.bias), args.p, args.seed)
        residual = args.x if args.adds_x else args.residual
        x = x if residual is None else residual + x
        if args.norm_weight is not None:
            x = reference.normalised(x, args.norm_weight, args.norm_bias, args.eps, args.centres)
        return (x,)

    def unread(self, args: Dense, backend: str, wanted: list[str]) -> tuple[str, ...]:
        return ("out", "residual") if args.norm_weight is None else ("out",)

    def backward(
        self, kernels: ModuleType, args: Dense, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        given = _contiguous(args._replace(residual=None))
        return kernels.backward(given, *outputs[1:], grads[0].contiguous(), wanted)


_dense = _Dense("dense", Dense)


def suits_dense(x: Tensor, weights: int, *parameters: Tensor | None) -> bool:
    """Whether to fuse layers that hold so many weights."""
    if not x.is_cpu or x.is_nested or x.ndim == 0 or not (weights and x.shape[-1]):
        return False
    least = min(_LEAST_NUMBERS, _LEAST_WORK * x.shape[-1] // weights)
    if is_small(x, least) or torch.is_autocast_enabled("cpu"):
        return False
    for tensor in (x, *parameters):
        if tensor is not None and not (tensor.dtype == torch.float32 and tensor.is_cpu):
            return False
    if backend_for(x, *parameters) != "numba":
        return False
    threads, rows = cpu_threads(), x.numel() // x.shape[-1]
    if weights > _CACHED_WEIGHTS and weights * threads > _MOST_COPIED:
        return False
    if is_forced():
        return True
    each = _ROWS_A_THREAD if weights <= _CACHED_WEIGHTS else _ROWS_A_THREAD_UNCACHED
    return rows >= each * threads or (rows >= each and rows * weights <= _SERIAL_WORK)


def dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    p: float = 0.0,
    *,
    up: tuple[Tensor, Tensor | None] | None = None,
    activation: str = "identity",
    hidden_p: float = 0.0,
    norm: tuple[Tensor, Tensor | None, float, bool] | None = None,
) -> Tensor:
    """`norm(residual + dropout(linear(dropout(activation(up(x))))))`, where `suits_dense`.

    `up` is a weight and a bias; `norm` is a weight, a bias, epsilon, and whether it centres.
    """
    up_weight, up_bias = up or (None, None)
    norm_weight, norm_bias, eps, centres = norm or (None, None, 0.0, False)
    _check_shapes(x, up_weight, up_bias, weight, bias, residual, norm_weight, norm_bias)
    args = Dense(
        *(x, up_weight, up_bias, weight, bias, None if residual is x else residual),
        *(norm_weight, norm_bias, draw_seed(hidden_p, x.device), draw_seed(p, x.device)),
        function=ACTIVATIONS.index(activation),
        hidden_p=float(hidden_p),
        p=float(p),
        eps=float(eps),
        centres=centres,
        adds_x=residual is x,
        keeps=torch.is_grad_enabled(),
    )
    return _dense("numba", args)[0]


def _check_shapes(
    x: Tensor,
    up_weight: Tensor | None,
    up_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
) -> None:
    """The kernel would read past the end of a tensor that is too small."""
    shape, (outputs, inner) = x.shape, weight.shape
    expected = (
        ("the first weight", up_weight, (inner, shape[-1])),
        ("the first bias", up_bias, (inner,)),
        ("the weight", weight if up_weight is None else None, (outputs, shape[-1])),
        ("the bias", bias, (outputs,)),
        ("the residual", residual, (*shape[:-1], outputs)),
        ("the norm's weight", norm_weight, (outputs,)),
        ("the norm's bias", norm_bias, (outputs,)),
    )
    for name, tensor, sizes in expected:
        if tensor is not None and tensor.shape != sizes:
            raise invalid(name, f"of shape {list(sizes)} for an input of {list(shape)}", tensor)
