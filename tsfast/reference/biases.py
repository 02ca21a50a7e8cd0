"""The learned attention biases as parameters, for any module that attends."""

import math
from typing import Any, Literal

import psutil
import torch
from torch import Tensor, nn

Enhance = int | Literal["relative"] | None

_NAMES = ("rel_bias", "enhance_bias", "enhance_rel_bias")
_DEFAULT_RADIUS = 127
_STARTING_WEIGHT = 0.01  # of a row, so that a trained model survives the addition


def check_bias_options(max_distance: int | None, enhance: Enhance) -> None:
    if max_distance is not None and (type(max_distance) is not int or max_distance < 0):
        raise ValueError(f"max_distance must be an integer of at least 0; got {max_distance!r}")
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


class LearnedBiases(nn.Module):
    """Gives a module the parameters that `tsfast.attention` takes under the same names.

    A state dict that has none of them, such as a `torch.nn` twin's, leaves them as they are.
    """

    def add_biases(
        self, heads: int, max_distance: int | None, enhance: Enhance, like: Tensor
    ) -> None:
        """Adds those that the module lacks, close to neutral, on `like`'s device and dtype."""
        check_bias_options(max_distance, enhance)
        present = self.biases()

        def add(name: str, *shape: int, length: int | None = None) -> None:
            value = 0.0 if length is None else math.log(math.expm1(_STARTING_WEIGHT / length))
            setattr(self, name, nn.Parameter(like.new_full(shape, value)))

        if max_distance is not None and "rel_bias" not in present:
            add("rel_bias", heads, 2 * max_distance + 1)
        if enhance is None or "enhance_bias" in present or "enhance_rel_bias" in present:
            return
        if enhance == "relative":
            radius = _DEFAULT_RADIUS if max_distance is None else max_distance
            add("enhance_rel_bias", heads, 2 * radius + 1, length=max(radius, _DEFAULT_RADIUS) + 1)
        else:
            check_dense_fits(enhance, 1, like.device)
            add("enhance_bias", enhance, enhance, length=enhance)

    def biases(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _NAMES if name in self._parameters}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if not any(prefix + name in state_dict for name in _NAMES):
            state_dict.update({prefix + name: bias for name, bias in self.biases().items()})
        super()._load_from_state_dict(state_dict, prefix, *args)
