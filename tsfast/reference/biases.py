"""The shapes and starting values of the learned attention biases."""

import math
from typing import Literal

import psutil
import torch
from torch import Tensor, nn

Enhance = int | Literal["relative"] | None

BIAS_NAMES = ("rel_bias", "enhance_bias", "enhance_rel_bias")
MAX_DISTANCE = 2**20
_DEFAULT_RADIUS = 127
_STARTING_WEIGHT = 0.01  # of a row, so that a trained model survives the addition


def check_bias_options(max_distance: int | None, enhance: Enhance) -> None:
    if max_distance is not None and not (
        type(max_distance) is int and 0 <= max_distance <= MAX_DISTANCE
    ):
        expected = f"an integer from 0 to {MAX_DISTANCE}"
        raise ValueError(f"max_distance must be {expected}; got {max_distance!r}")
    if enhance not in (None, "relative") and (type(enhance) is not int or enhance < 1):
        raise ValueError(f'enhance must be a token count or "relative"; got {enhance!r}')


def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total if device.type == "cpu" else math.inf


def check_dense_fits(tokens: int, copies: int, device: torch.device) -> None:
    # The bias, its softplus, their two gradients and Adam's two moments, all in fp32.
    needed, available = 24 * copies * tokens**2, _memory(device)
    if needed > available:
        raise ValueError(
            f"a dense enhancement bias over {tokens} tokens needs {needed / 2**30:.0f} GiB to "
            f'train and {device} has {available / 2**30:.0f} GiB; use enhance="relative", '
            "whose size does not grow with the length"
        )


def starting_biases(
    heads: int, max_distance: int | None, enhance: Enhance, like: Tensor
) -> dict[str, nn.Parameter]:
    """Close to neutral, on `like`'s device and in its dtype, under `tsfast.attention`'s names."""
    check_bias_options(max_distance, enhance)

    def boost(length: int, *shape: int) -> Tensor:
        return like.new_full(shape, math.log(math.expm1(_STARTING_WEIGHT / length)))

    biases = {}
    if max_distance is not None:
        biases["rel_bias"] = like.new_zeros(heads, 2 * max_distance + 1)
    if enhance == "relative":
        radius = _DEFAULT_RADIUS if max_distance is None else max_distance
        biases["enhance_rel_bias"] = boost(max(radius, _DEFAULT_RADIUS) + 1, heads, 2 * radius + 1)
    elif enhance is not None:
        check_dense_fits(enhance, 1, like.device)
        biases["enhance_bias"] = boost(enhance, enhance, enhance)
    return {name: nn.Parameter(bias) for name, bias in biases.items()}
