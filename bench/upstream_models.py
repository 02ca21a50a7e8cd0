"""Other people's models, built from their own code, each with a batch to run."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Subject(NamedTuple):
    model: nn.Module
    run: Callable[[Any], Tensor]  # of the model or a converted copy: its output, or its loss


def _import_model(folder: Path, name: str) -> ModuleType:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    if "reformer_pytorch" not in sys.modules and not importlib.util.find_spec("reformer_pytorch"):
        # Its attention file imports this for Reformer alone.
        placeholder: Any = ModuleType("reformer_pytorch")
        placeholder.LSHSelfAttention = None
        sys.modules["reformer_pytorch"] = placeholder
    return importlib.import_module(f"models.{name}")


def time_series_library(
    folder: Path, name: str, batch: int = 32, variables: int = 7, **changes: Any
) -> Subject:
    """With the defaults of its `run.py`, but for a width of 128."""
    settings = {
        **dict.fromkeys(("enc_in", "dec_in", "c_out"), variables),
        **{"task_name": "long_term_forecast", "features": "M", "embed": "timeF", "freq": "h"},
        **{"seq_len": 96, "label_len": 48, "pred_len": 96, "patch_len": 16, "moving_avg": 25},
        **{"d_model": 128, "d_ff": 256, "n_heads": 8, "e_layers": 2, "d_layers": 1, "factor": 3},
        **{"dropout": 0.1, "activation": "gelu", "use_norm": 1, "distil": True},
        **{"p_hidden_dims": [128, 128], "p_hidden_layers": 2},
    }
    config = SimpleNamespace(**settings | changes)
    model = _import_model(folder, name).Model(config)
    lengths = config.seq_len, config.label_len + config.pred_len
    inputs = [torch.randn(batch, length, width) for length in lengths for width in (variables, 4)]
    return Subject(model, lambda model: model(*inputs))


def neuralforecast(name: str, batch: int, length: int = 96, **options: Any) -> Subject:
    """With its own defaults, on one batch of windows."""
    model = getattr(importlib.import_module("neuralforecast.models"), name)
    windows = dict.fromkeys(("futr_exog", "hist_exog", "stat_exog"))
    batches = windows | {"insample_y": torch.randn(batch, length, options.get("n_series", 1))}
    built = model(**{"h": 24, "input_size": length} | options)
    return Subject(built, lambda model: model(batches))


def patchtst_of_transformers(batch: int = 32, **changes: Any) -> Subject:
    from transformers import PatchTSTConfig, PatchTSTForPrediction

    sizes = {"context_length": 336, "patch_length": 16, "patch_stride": 8, "prediction_length": 96}
    rates = {"attention_dropout": 0.1, "ff_dropout": 0.1, "path_dropout": 0.1}
    config = PatchTSTConfig(**{"num_input_channels": 7} | sizes | rates | changes)
    x = torch.randn(batch, config.context_length, config.num_input_channels)
    return Subject(PatchTSTForPrediction(config), lambda model: model(x).prediction_outputs)


def torch_transformer() -> Subject:
    source, target = torch.randn(32, 96, 128), torch.randn(32, 48, 128)
    mask = nn.Transformer.generate_square_subsequent_mask(48)
    model = nn.Transformer(128, 8, 2, 2, 256, batch_first=True)
    return Subject(model, lambda model: model(source, target, tgt_mask=mask, tgt_is_causal=True))


@functools.lru_cache(1)
def _pretrained(name: str) -> nn.Module:
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained(f"amazon/{name}").model


def chronos(name: str, batch: int, length: int, group: int = 1) -> Subject:
    """A forecast of 64 steps. `group` is the number of series that Chronos-2 takes together."""
    inputs: dict[str, Any] = {"context": torch.randn(batch, length).cumsum(1)}
    if name == "chronos-2":
        inputs |= {"num_output_patches": 4, "group_ids": torch.arange(batch) // group}
    return Subject(_pretrained(name), lambda model: model(**inputs).quantile_preds)
