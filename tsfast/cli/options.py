"""The options that several commands share. They become typed configs here, once."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..configs import Config
from ..data.options import ReadOptions, Spelling
from ..training.settings import Options, Output, Settings

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A table: CSV, Parquet and others.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a trained run.")]
Device = Annotated[str | None, typer.Option(help=Settings.model_fields["device"].description)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")]

_TYPES = {"integer": int, "number": float, "boolean": bool, "string": str, "array": list[str]}


def _flag(name: str, kind: Any, text: str, panel: str, required: bool = False) -> inspect.Parameter:
    option = typer.Option(f"--{name.replace('_', '-')}", help=text, rich_help_panel=panel)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if required else None,
        annotation=Annotated[kind if required else kind | None, option],
    )


def _flags_of(config: type[Config], panel: str, **kinds: type) -> list[inspect.Parameter]:
    """A flag for each field that has a description."""
    flags = []
    for name, field in config.model_json_schema()["properties"].items():
        if "description" in field:
            kind = kinds.get(name) or _TYPES[field.get("anyOf", [field])[0]["type"]]
            flags.append(_flag(name, kind, field["description"], panel))
    return flags


def _value(text: str) -> object:
    """JSON, a bare list of numbers, or else the text itself."""
    for spelling in (text, text.lower().replace("none", "null"), f"[{text}]"):
        try:
            return json.loads(spelling)
        except ValueError:
            continue
    return text


def _options(**given: Any) -> Options:
    values = {name: _value(given[name]) for name in given.keys() & {"split", "patch_len"}}
    for setting in given.pop("set", []):
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes name=value; got {setting!r}")
        values[name.replace("-", "_")] = _value(text)
    return Options.of(**given | values)


# For each type: its flags, and what makes it from those that were given.
_GROUPS: dict[type, tuple[list[inspect.Parameter], Callable[..., object]]] = {
    Spelling: (_flags_of(Spelling, "Data"), lambda **given: Spelling.of(given)),
    Options: (
        [
            *_flags_of(ReadOptions, "Data"),
            *_flags_of(Settings, "Training", split=str),
            _flag("patch_len", str, 'Steps per token; for tsformer also "auto".', "Model"),
            _flag("set", list[str], "Any other setting or model option, as name=value.", "Model"),
        ],
        _options,
    ),
    Output: (
        [
            _flag("out", Path, "The folder for the run.", "Run", required=True),
            _flag("resume", bool, "Continue the run in --out from its checkpoint.", "Run"),
            _flag("overwrite", bool, "Replace the run in --out, once the new one is done.", "Run"),
        ],
        lambda out, **given: Output(out, **given),
    ),
}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows each of a command's parameters of type `Options`, `Output` or `Spelling` as flags."""
    parameters, groups = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and parameter.annotation in _GROUPS:
            groups[name] = _GROUPS[parameter.annotation]
        else:
            parameters.append(parameter)
    parameters += [flag for flags, _ in groups.values() for flag in flags]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, (flags, make) in groups.items():
            own = {flag.name: values.pop(flag.name) for flag in flags}
            values[name] = make(**{flag: value for flag, value in own.items() if value is not None})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def check_new(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists; choose another name, or pass --overwrite")
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
