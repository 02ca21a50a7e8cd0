"""The learned attention biases and the window, for any module that attends."""

from typing import Any

from torch import Tensor, nn

from ..ops import checks
from ..reference.biases import BIAS_NAMES, Enhance, check_bias_options, starting_biases


class LearnedBiases(nn.Module):
    """Gives a module the parameters that `tsfast.attention` takes under the same names.

    A state dict that has none of them, such as a `torch.nn` twin's, leaves them as they are.
    """

    window: int | None = None
    path: str | None = None  # its name in a converted model, for errors

    def add_biases(
        self, heads: int, max_distance: int | None, enhance: Enhance, like: Tensor
    ) -> None:
        """Adds those that the module lacks, close to neutral, on `like`'s device and dtype."""
        check_bias_options(max_distance, enhance)
        present = self.biases()
        if "enhance_bias" in present or "enhance_rel_bias" in present:
            enhance = None
        wanted = starting_biases(heads, max_distance, enhance, like)
        for name in BIAS_NAMES:
            if name not in present:  # an absent one is None, which is quicker to look up
                self.register_parameter(name, wanted.get(name))

    def set_window(self, window: int | None) -> None:
        """None leaves the window as it is."""
        if window is not None:
            checks.check_int("window", window, 0)
            self.window = int(window)

    def biases(self) -> dict[str, Any]:
        """Those that are present, and the window, as keywords of `tsfast.attention`.

        They are read as attributes: FSDP, pruning and the like turn parameters into other things.
        """
        found = {name: getattr(self, name, None) for name in (*BIAS_NAMES, "window")}
        return {name: value for name, value in found.items() if value is not None}

    def dense_tokens(self) -> int | None:
        """The number of tokens that a dense enhancement bias demands."""
        bias = getattr(self, "enhance_bias", None)
        return None if bias is None else bias.shape[-1]

    def check_tokens(self, keys: int) -> None:
        tokens = self.dense_tokens()
        if tokens is not None and tokens != keys:
            raise ValueError(
                f"{self.path or type(self).__name__} has an enhancement bias for {tokens} tokens "
                f'but got {keys}; use enhance={keys} for this layer, or enhance="relative"'
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if not any(prefix + name in state_dict for name in BIAS_NAMES):
            own = self.named_parameters(recurse=False)
            state_dict.update({prefix + name: bias for name, bias in own if name in BIAS_NAMES})
        super()._load_from_state_dict(state_dict, prefix, *args)
