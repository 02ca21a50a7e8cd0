"""The options that several commands share, declared once."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A CSV (also compressed), Parquet or .npy file.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a trained run.")]
Label = Annotated[
    str | None,
    typer.Option(
        help="For one series a row: the label column's name, or without a header its number."
    ),
]


def _group(panel: str, **options: tuple[Any, str]) -> dict[str, Any]:
    def option(name: str, kind: Any, text: str) -> Any:
        declared = typer.Option(f"--{name.replace('_', '-')}", help=text, rich_help_panel=panel)
        return Annotated[kind | None, declared]

    return {name: option(name, *rest) for name, rest in options.items()}


SPELLING = _group(
    "Data",
    date_format=(str, "For ambiguous dates, such as %d/%m/%Y."),
    decimal=(str, "For ambiguous numbers: . or ,"),
)
COLUMNS = _group(
    "Data",
    time=(str, "The time column. By default, the first that holds dates."),
    target=(list[str], "A column to model; repeat it for more. By default, all."),
    id=(str, "The column that names the series, in a long file with many."),
    holiday=(str, "A column that is not 0 on holidays, for emaformer."),
)
TRAINING = _group(
    "Training",
    resume=(bool, "Continue the run in --out from its checkpoint."),
    overwrite=(bool, "Replace the run in --out."),
    split=(str, "Training, validation and test rows, or fractions. By default 0.7,0.1,0.2."),
    epochs=(int, "At most so many; by default 10."),
    max_steps=(int, "At most so many optimiser steps."),
    patience=(int, "Stop after so many epochs without a better validation loss."),
    batch_size=(int, "Windows per step, over all processes."),
    learning_rate=(float, "The peak rate."),
    seed=(int, "By default 0."),
    set=(list[str], "Any other setting or model option, as name=value; repeat it for more."),
) | _group(
    "Scale",
    precision=(str, "fp32 or bf16."),
    accumulate=(int, "Cut each batch into so many parts, to save memory."),
    checkpointing=(bool, "Recompute encoder layers in the backward pass, to save memory."),
    sequence_parallel=(int, "Under torchrun, so many processes share each window; for emaformer."),
    cuda_graph=(bool, "On one GPU, launch each forward and backward pass as one CUDA graph."),
)


def _value(text: str) -> Any:
    """JSON, a bare list of numbers, or else the text itself."""
    for spelling in (text, text.lower().replace("none", "null"), f"[{text}]"):
        try:
            return json.loads(spelling)
        except ValueError:
            continue
    return text


def _collect(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None}
    for setting in options.pop("set", []):
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes name=value; got {setting!r}")
        options[name.replace("-", "_")] = _value(text)
    if "split" in given and isinstance(options.get("split"), str):
        options["split"] = _value(options["split"])
    return options


def with_options(*groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the groups to a command, which receives those that were given as `options`."""
    shared = {name: kind for group in groups for name, kind in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            options = _collect({name: values.pop(name) for name in shared})
            command(options, **values)

        own = list(inspect.signature(command).parameters.values())[1:]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in shared.items()
        ]
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate


def patch_option(patch_len: str | None) -> dict[str, Any]:
    return {} if patch_len is None else {"patch_len": _value(patch_len)}
