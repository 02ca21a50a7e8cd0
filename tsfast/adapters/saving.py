"""Biases and windows in the files of NeuralForecast and transformers.

Both rebuild a model from its settings and ignore weights that it has no place for. So a model that
has either gets a setting that stops their loaders, with a message that names ours.
"""

import functools
import sys
from typing import Any

from torch import nn

from ..nn.biases import LearnedBiases

SETTING = "tsfast"  # holds the windows by module, which are no weights
NEURALFORECAST_TAG = "__nf__"  # its loader refuses, and quotes, a tag that it does not know
TRANSFORMERS_STOP = "experts_implementation"  # checked for every model, and unused by these


def _advice(kind: str) -> str:
    return (
        "tsfast.convert gave this model biases or a window; load it with "
        f"tsfast.load_converted({kind}, path)"
    )


def _windows(model: nn.Module) -> dict[str, int | None]:
    """Of each attention that has any option."""
    return {
        name: module.window
        for name, module in model.named_modules()
        if isinstance(module, LearnedBiases) and module.biases()
    }


def comes_from(kind: type, package: str, name: str | None = None) -> bool:
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == package]
    return any(name in (None, base.__name__) for base in bases)


def mark(model: nn.Module) -> None:
    marked: list[Any] = []
    for module in model.modules():
        kind, config = type(module), getattr(module, "config", None)
        if comes_from(kind, "neuralforecast", "BaseModel") and (windows := _windows(module)):
            stop = {NEURALFORECAST_TAG: _advice("NeuralForecast")}
            settings: Any = module.hparams
            settings[SETTING] = stop | {"windows": windows}
        # All parts of a model share its config, and the outermost comes first.
        is_new = comes_from(type(config), "transformers") and all(config is not c for c in marked)
        if is_new and (windows := _windows(module)):
            setattr(config, TRANSFORMERS_STOP, _advice("ModelClass"))
            setattr(config, SETTING, getattr(config, SETTING, {}) | windows)
            marked.append(config)
    base = sys.modules.get("neuralforecast.common._base_model")
    if base and not comes_from(type(model), "neuralforecast", "BaseModel"):
        _mark_before_saving(base.BaseModel)


@functools.cache
def _mark_before_saving(kind: Any) -> None:
    """A part cannot reach the model that holds it, so each model is marked when it is saved."""
    name = "serialize" if hasattr(kind, "serialize") else "save"  # in older releases
    write = getattr(kind, name)

    @functools.wraps(write)
    def mark_and_write(model: nn.Module, *args: Any, **options: Any) -> Any:
        mark(model)
        return write(model, *args, **options)

    setattr(kind, name, mark_and_write)
