"""Loading a model that NeuralForecast or transformers saved after `convert`."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from ..nn.biases import LearnedBiases
from ..reference.biases import BIAS_NAMES
from . import saving
from .conversion import convert, finish_upgrade, upgrade


class _Stored(NamedTuple):
    tensors: dict[str, Tensor]
    windows: dict[str, int | None]


def _find(modules: dict[str, nn.Module], stored: str) -> str:
    """The attention's path. What was converted or saved may be a part of the model, or hold it."""
    paths = [name for name, module in modules.items() if isinstance(module, LearnedBiases)]
    ends = [p for p in paths if f".{p}".endswith(f".{stored}") or stored.endswith(f".{p}")]
    if stored in paths or len(ends) == 1:
        return stored if stored in paths else ends[0]
    raise ValueError(f"the saved {stored} matches {len(ends)} swapped attentions, and not one")


def _restore(model: nn.Module, stored: _Stored) -> None:
    modules = dict(convert(model).named_modules())
    like = next(model.parameters())
    for key, bias in stored.tensors.items():
        path, _, name = key.rpartition(".")
        if name in BIAS_NAMES:
            path = _find(modules, path)
            setattr(modules[path], name, nn.Parameter(bias.to(like, copy=True)))
            upgrade(modules, path, None, None, None)
    for path, window in stored.windows.items():
        if window is not None:
            upgrade(modules, _find(modules, path), None, None, window)
    finish_upgrade(model)


def _from_transformers(kind: Any, folder: Path, options: dict[str, Any]) -> nn.Module:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, **{saving.TRANSFORMERS_STOP: None})
    windows = vars(config).pop(saving.SETTING, {})
    model = kind.from_pretrained(folder, config=config, **options)
    tensors: dict[str, Tensor] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(file, "pt") as opened:
            keys = [key for key in opened.keys() if key.endswith(BIAS_NAMES)]  # noqa: SIM118
            tensors |= {key: opened.get_tensor(key) for key in keys}
    _restore(model, _Stored(tensors, windows))
    return model


def _without_stop(file: Path, target: Path) -> _Stored | None:
    """Copies one of NeuralForecast's files. If it is a model's, returns what its loader drops."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            header = opened.metadata() or {}
    except safetensors.SafetensorError:  # its own loader knows the other formats
        header = {}
    if "hyper_parameters" not in header:
        shutil.copyfile(file, target)
        return None
    settings, tensors = json.loads(header["hyper_parameters"]), safetensors.torch.load_file(file)
    windows = settings.pop(saving.SETTING, {}).get("windows", {})
    safetensors.torch.save_file(
        tensors, target, header | {"hyper_parameters": json.dumps(settings)}
    )
    return _Stored(tensors, windows)


def _holds(stored: _Stored, model: nn.Module) -> bool:
    state = model.state_dict()
    shared = state.keys() & stored.tensors.keys()
    return bool(shared) and all(
        state[key].shape == stored.tensors[key].shape
        and torch.allclose(state[key].cpu(), stored.tensors[key], 0, 0, equal_nan=True)
        for key in shared
    )


def _from_neuralforecast(kind: Any, path: Path, options: dict[str, Any]) -> Any:
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    with tempfile.TemporaryDirectory() as folder:
        found = {file.stem: _without_stop(file, Path(folder, file.name)) for file in files}
        loaded = kind.load(folder if path.is_dir() else str(Path(folder, path.name)), **options)
    stored = {stem: one for stem, one in found.items() if one is not None}
    if isinstance(loaded, nn.Module):
        _restore(loaded, next(iter(stored.values()), _Stored({}, {})))
        return loaded
    # It keeps each model twice, as fitted and as a start for the next fit.
    for model, start in zip(loaded.models, loaded.models_init, strict=True):
        named = [stem for stem in stored if stem.rpartition("_")[0] == model.alias]
        stem = next((stem for stem in named if _holds(stored[stem], model)), None)
        own = _Stored({}, {}) if stem is None else stored.pop(stem)
        for each in {id(model): model, id(start): start}.values():
            _restore(each, own)
    return loaded


def load_converted(kind: type, path: str | os.PathLike[str], **options: Any) -> Any:
    """Loads what another library saved, converts it, and restores its biases and windows.

    Args:
        kind: `NeuralForecast`, one of its model classes, or a model class of transformers.
        path: the local folder or file that its `save` or `save_pretrained` wrote.
        options: for its own `load` or `from_pretrained`.
    """
    if not Path(path).exists():
        raise FileNotFoundError(f"{path} does not exist; load_converted reads local paths")
    if isinstance(kind, type) and saving.comes_from(kind, "neuralforecast"):
        return _from_neuralforecast(kind, Path(path), options)
    if isinstance(kind, type) and saving.comes_from(kind, "transformers"):
        return _from_transformers(kind, Path(path), options)
    raise ValueError(f"kind must be a class of NeuralForecast or transformers; got {kind!r}")
