"""Matrix products through oneDNN, which torch reaches as convolutions of width 1."""

import torch
from torch import Tensor


def _image(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.shape[-1]).contiguous().permute(0, 3, 1, 2)


def _filters(weight: Tensor) -> Tensor:
    return weight.contiguous().view(weight.shape[0], 1, 1, -1).permute(0, 3, 1, 2)


def _rows(image: Tensor, like: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).contiguous().view(*like.shape[:-1], -1).detach()


def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _rows(torch.conv2d(_image(x), _filters(weight), bias), x)


def backward(x: Tensor, weight: Tensor, grad: Tensor, wanted: list[str]) -> dict[str, Tensor]:
    needs = ["x" in wanted, "weight" in wanted, False]
    plain = [1, 1], [0, 0], [1, 1], False, [0, 0], 1  # stride, padding, dilation and so on
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        _image(grad), _image(x), _filters(weight), weight.shape[:1], *plain, needs
    )
    return {
        "x": _rows(dx, x) if needs[0] else dx,
        "weight": dweight.flatten(1) if needs[1] else dweight,
        # oneDNN would add the rows one by one, which loses a digit.
        "bias": grad.flatten(0, -2).sum(0) if "bias" in wanted else grad,
    }
