"""Other people's models, before and after `tsfast.convert`."""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tsfast
from tsfast.diagnostics.timing import race

from . import upstream_models as models
from .machine import environment, keep_memory
from .rows import Row, results, store
from .upstream_models import Subject

LIBRARY = "Time-Series-Library"
_TOLERANCE = 2e-3  # of the largest output, and of the largest gradient


class Case(NamedTuple):
    source: str
    model: str
    shape: str
    build: Callable[[], Subject]
    trains: bool = True

    @property
    def name(self) -> str:
        work = "training" if self.trains else "inference"
        return f"{self.source} {self.model}, {self.shape}, {work}"


def _library_cases(folder: Path) -> list[Case]:
    def case(model: str, shape: str, **changes: Any) -> Case:
        build = partial(models.time_series_library, folder, model, **changes)
        return Case(LIBRARY, model.replace("_", " "), shape, build)

    narrow = {"d_model": 16, "d_ff": 128, "n_heads": 4, "e_layers": 3, "dropout": 0.3}
    usual = "32 x 96 x 7, d=128"
    return [
        case("PatchTST", "32 x 336 x 7, d=16, dropout 0.3", seq_len=336, **narrow),
        case("PatchTST", usual),
        case("iTransformer", usual),
        case("iTransformer", "16 x 96 x 137, d=128", batch=16, variables=137),
        case("iTransformer", "16 x 96 x 321, d=128", batch=16, variables=321),
        case("TimeXer", usual),
        case("Nonstationary_Transformer", usual),
        case("Transformer", usual),
        case("Autoformer", usual),
        case("DLinear", "32 x 336 x 321", seq_len=336, variables=321),
        case("PatchTST", usual)._replace(trains=False),
        case("iTransformer", "1 x 96 x 7, d=128", batch=1)._replace(trains=False),
    ]


def cases(library: Path | None) -> list[Case]:
    def forecaster(model: str, shape: str, batch: int, **options: Any) -> Case:
        build = partial(models.neuralforecast, model, batch, **options)
        return Case("NeuralForecast", model, shape, build)

    def chronos(name: str, batch: int, length: int, trains: bool = False, group: int = 1) -> Case:
        shape = f"{batch} x {length}" + (f", groups of {group}" if group > 1 else "")
        return Case(
            "Chronos", name, shape, partial(models.chronos, name, batch, length, group), trains
        )

    return [
        *([] if library is None else _library_cases(library)),
        forecaster("PatchTST", "1024 x 96", 1024),
        forecaster("PatchTST", "256 x 336", 256, length=336),
        forecaster("iTransformer", "32 x 96 x 7", 32, n_series=7),
        forecaster("TimeXer", "32 x 96 x 7", 32, n_series=7),
        forecaster("VanillaTransformer", "128 x 96", 128),
        Case("transformers", "PatchTST", "32 x 336 x 7", models.patchtst_of_transformers),
        Case("torch.nn", "Transformer", "32 x 96 and 48, d=128", models.torch_transformer),
        chronos("chronos-bolt-tiny", 1, 512),
        chronos("chronos-bolt-tiny", 32, 2048),
        chronos("chronos-bolt-tiny", 32, 512, trains=True),
        chronos("chronos-bolt-small", 32, 512),
        chronos("chronos-bolt-small", 16, 512, trains=True),
        chronos("chronos-2", 1, 512),
        chronos("chronos-2", 16, 512),
        chronos("chronos-2", 16, 512, group=4),
        chronos("chronos-2", 128, 64),
    ]


def _step(subject: Subject, model: nn.Module, trains: bool) -> Tensor:
    with torch.set_grad_enabled(trains):
        output = subject.run(model)
    if trains:
        model.zero_grad()
        (output - 1).square().mean().backward()
    return output


def _require_same(case: Case, subject: Subject, converted: nn.Module) -> None:
    """In evaluation mode, since dropout draws other masks."""
    found = []
    for model in (subject.model.eval(), converted.eval()):
        output = _step(subject, model, case.trains).detach()
        grads = [p.grad.flatten() for p in model.parameters() if case.trains and p.grad is not None]
        found.append([output, torch.cat(grads)] if grads else [output])
    for what, expected, got in zip(("output", "gradient"), *found, strict=False):
        error = (got - expected).abs().max() / expected.abs().max()
        if not error <= _TOLERANCE:
            raise AssertionError(f"{case.name}: the {what} differs by {error:.2g} of its size")


def measure(case: Case, seconds: float) -> Row:
    torch.manual_seed(0)
    subject = case.build()
    converted = tsfast.convert(copy.deepcopy(subject.model))
    _require_same(case, subject, converted)
    both = {"original": subject.model, "converted": converted}
    steps: dict[str, Callable[[], object]] = {
        name: partial(_step, subject, model.train(case.trains), case.trains)
        for name, model in both.items()
    }
    times = race(steps, seconds)
    medians = {f"{name}_seconds": float(f"{statistics.median(t):.4g}") for name, t in times.items()}
    described = {"source": case.source, "model": case.model, "shape": case.shape}
    return {"name": case.name, **described, "trains": case.trains, **medians, **environment("cpu")}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench upstream", description=__doc__)
    parser.add_argument("library", type=Path, nargs="?", help=f"a checkout of {LIBRARY}")
    parser.add_argument("--rows", type=Path, default=results("upstream"))
    parser.add_argument("--only", default="", help="rows whose names contain this")
    parser.add_argument("--seconds", type=float, default=1.5, help="to time each case for")
    args = parser.parse_args(argv)
    if args.library and not (args.library / "layers" / "Transformer_EncDec.py").exists():
        parser.error(f"{args.library} is not a checkout of {LIBRARY}")
    keep_memory()
    for case in cases(args.library):
        if args.only in case.name:
            row = measure(case, args.seconds)
            before, after = row["original_seconds"], row["converted_seconds"]
            print(f"{case.name}: {before * 1e3:.3g} ms, {before / after:.2f} times", flush=True)
            store(args.rows, row)
