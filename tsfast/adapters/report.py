"""What `convert` did to each module of a model."""

import re
from typing import NamedTuple

from torch import nn

from ..nn import TransformerEncoderLayer
from ..nn.biases import LearnedBiases
from . import registry
from .base import Adapter, obstacle, parts_at
from .conversion import attention_role, check_model

_NO_ADAPTER = "tsfast has nothing for this class"
_FUSED = "the layer that holds it reads it"


class Entry(NamedTuple):
    name: str  # as in `named_modules`
    kind: str  # its class's name
    swapped: bool
    reason: str  # why it was left; for a swapped one, what limits it, or ""
    biases: tuple[str, ...]  # as in `tsfast.attention`, with "window" if it has one


class Report(list[Entry]):
    """Prints as a table, with repeated layers on one line and without the plain modules."""

    def __str__(self) -> str:
        counts: dict[tuple[str, ...], int] = {}
        for entry in self:
            if entry.reason not in (_NO_ADAPTER, _FUSED):
                name = re.sub(r"(?<![^.])\d+(?=\.|$)", "*", entry.name) or "(the model)"
                notes = [", ".join(entry.biases), entry.reason]
                state = "swapped" if entry.swapped else "left"
                row = name, entry.kind, state, "; ".join(filter(None, notes))
                counts[row] = counts.get(row, 0) + 1
        rows = [("module", "class", "count", "", "")]
        rows += [(name, kind, str(n), *rest) for (name, kind, *rest), n in counts.items()]  # type: ignore[misc]
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if others := sorted({entry.kind for entry in self if entry.reason == _NO_ADAPTER}):
            lines.append(f"Left as they are, with no adapter: {', '.join(others)}")
        return "\n".join(lines)

    __repr__ = __str__


def _limit(modules: dict[str, nn.Module], name: str) -> str:
    module = modules[name]
    if isinstance(module, Adapter) and (reason := obstacle(module)):
        return f"runs its original code, as {reason}"
    if isinstance(module, TransformerEncoderLayer) and not module._has_stock_parts():
        return "calls its parts one by one, as one is replaced, patched or hooked"
    if isinstance(module, LearnedBiases):
        role = attention_role(modules, name, type(module))
        if role == "cross" and not module.biases():
            return "cross-attention, which gets no biases"
        if role == "unknown":
            return "taken for self-attention, as no call of it can be read"
    return ""


def _parts_read(module: nn.Module) -> list[nn.Module | None]:
    if isinstance(module, Adapter):
        paths = () if obstacle(module) else module._upstream.parts
        return [part for path in paths for _, part in parts_at(module, path)]
    return list(module.children())


def conversion_report(model: nn.Module) -> Report:
    """One entry for each module: swapped or left, why, and the biases that it has.

    It describes the model as it is now, with the hooks and replacements made since `convert`.
    """
    check_model(model)
    modules, report = dict(model.named_modules()), Report()
    read: set[nn.Module | None] = set()
    for name, choice in registry.plan(model).items():
        module = modules[name]
        swapped = choice.kind is type(module)
        if swapped:
            reason = _limit(modules, name)
            read.update(_parts_read(module))
        elif choice.kind is not None:
            reason = "convert has not been called on it"
        else:
            reason = choice.reason or (_FUSED if module in read else _NO_ADAPTER)
        biases = tuple(module.biases()) if isinstance(module, LearnedBiases) else ()
        report.append(Entry(name, type(module).__name__, swapped, reason, biases))
    return report
