"""The table that opens docs/benchmarks.md: the range of speed-ups for each kind of work."""

import re

from ..rows import Row, read, results
from . import markdown, span, speed

# What the guide calls a kind of work, and a pattern for the names of its rows.
_KINDS = {
    "Many tokens, narrow heads: EMAformer, TSFormer": r"model (EMAformer|TSFormer) ",
    "Wide layers, hundreds of variables: FreEformer": r"model FreEformer .*321\]",
    "Wide layers, a few variables: FreEformer": r"model FreEformer .*, 7\]",
    "A converted `nn.TransformerEncoder`, training": r"encoder \[(32|2), .*dropout",
    "The same, inference": r"encoder \[(32|2), .*inference",
    "The same on ten tokens": r"encoder \[1, 10, ",
    "Attention with a relative bias": r"attention .*relative",
}


def _speed_ups(row: Row) -> tuple[float | None, float | None]:
    """Over plain code, and over kernels off."""
    if "beside" in row:
        return row["beside_seconds"] / row["seconds"], None
    plain, off = speed.fastest(row, kernels_off=False), speed.fastest(row, kernels_off=True)
    return speed.speed_up(row, plain) if plain else None, speed.speed_up(row, off) if off else None


def table() -> str:
    rows = read(results("speed")) + read(results("interfaces"))
    lines = []
    for kind, pattern in _KINDS.items():
        own = {row["name"]: _speed_ups(row) for row in rows if re.match(pattern, row["name"])}
        with_dropout = [plain for name, (plain, _) in own.items() if plain and _drops(name)]
        without = [plain for name, (plain, _) in own.items() if plain and not _drops(name)]
        kernels = [off for _, off in own.values() if off]
        lines.append([kind, span(with_dropout), span(without), span(kernels)])
    headers = ["Work", "Over plain code, with dropout", "Without dropout", "Over kernels off"]
    return markdown(headers, lines)


def _drops(name: str) -> bool:
    return ", dropout" in name
