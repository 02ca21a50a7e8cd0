"""Choosing tiles. The result is a table in the form of `tsfast_kernels/gpu/tiles.json`.

On a GPU, each class of shapes gets the candidate that passes parity and is fastest. Without one,
it keeps its tile unless that spills, and then gets the largest candidate that does not.
"""

import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tsfast.diagnostics import parity
from tsfast.diagnostics.cases import Where
from tsfast.diagnostics.timing import race
from tsfast_kernels.gpu import tiles
from tsfast_kernels.gpu.runtime import GPUS, Tile, gpu_of

from . import compiler
from .measure import checked_case
from .shapes import Spec

Rows = dict[str, dict[str, Any]]


def candidates(key: str, tile: Tile) -> list[Tile]:
    """Largest first."""
    columns: tuple[int, ...]
    if key.startswith("attention"):
        columns = (128, 64, 32, 16) if "/long/" in key else (tile.columns,)
        found = [
            Tile(*sizes, tile.stages)
            for sizes in itertools.product((128, 64, 32, 16), columns, (2, 4, 8))
        ]
        found = [
            one
            for one in found
            if 64 <= one.rows * one.columns // one.warps <= 2048 or one.rows == 16
        ]
    elif key.startswith("patch_embed"):
        found = [
            Tile(*sizes, 1) for sizes in itertools.product((128, 64, 32, 16), (128, 64), (4, 8))
        ]
    else:
        columns = (32, 64, 128) if key.endswith("wide") else (tile.columns,)
        found = [
            Tile(*sizes, 1)
            for sizes in itertools.product((4096, 2048, 1024, 512), columns, (2, 4, 8))
        ]
    return sorted(found, key=lambda one: (-one.rows * one.columns, one.warps, -one.rows))


def _keys_of(call: Callable[[], object]) -> dict[str, Tile]:
    used: dict[str, Tile] = {}
    with tiles.override(used.setdefault):
        call()
    return used


def _trying(rows: Rows, key: str, tile: Tile) -> Any:
    chosen = {name: Tile(*row["tile"]) for name, row in rows.items()} | {key: tile}
    return tiles.override(chosen.get)


def by_compiler(gpu: str, arithmetic: str) -> Rows:
    users: dict[str, tuple[Tile, list[Any]]] = {}
    for _, call in compiler.benchmark_calls(arithmetic):
        for key, tile in _keys_of(
            functools.partial(compiler.compile_calls, gpu, arithmetic, call)
        ).items():
            users.setdefault(key, (tile, []))[1].append(call)

    def is_clean(key: str, tile: Tile) -> bool:
        with _trying({}, key, tile):
            return not any(
                one.spilled
                or one.shared > GPUS[gpu].shared_memory
                or (key.startswith("attention") and not one.wide_access)
                for call in reversed(users[key][1])
                for one in compiler.compile_calls(gpu, arithmetic, call)
                if one.kernel == key.split("/")[0]
            )

    rows: Rows = {}
    for key, (tile, _) in users.items():
        if not is_clean(key, tile):
            smaller = [
                one
                for one in candidates(key, tile)
                if one.rows * one.columns <= tile.rows * tile.columns
            ]
            clean = next((one for one in smaller if is_clean(key, one)), None)
            print(f"{gpu} {key}: {tile} -> {clean}", flush=True)
            rows |= {key: {"tile": clean, "chosen by": "compiler"}} if clean else {}
    return rows


def by_timing(
    specs: list[Spec], on: Where, seconds: float, save: Callable[[str, Rows], None]
) -> None:
    """Each class is tuned on the first shape that uses it. `save` is called after each."""
    rows: Rows = {}
    gpu, end = gpu_of(torch.empty(0, device=on.device)).name, time.monotonic() + seconds
    for spec in (spec for spec in specs if spec.backward and spec.family != "model"):
        case, small = spec.build(on), checked_case(spec, on)
        call = case.call(case.ours)
        for key, start in _keys_of(call).items():
            if key in rows:
                continue
            times: dict[Tile, float] = {}
            # Nearest first, so that a sweep that runs out of time has tried the likeliest.
            others = sorted(
                candidates(key, start),
                key=lambda one: sum(a != b for a, b in zip(one, start, strict=True)),
            )
            for tile in dict.fromkeys(
                [start, *others[:10], start._replace(stages=start.stages + 1)]
            ):
                if time.monotonic() > end:
                    break
                try:
                    with _trying(rows, key, tile):
                        taken = statistics.median(race({"": call}, 0.0, 3)[""])
                        if taken < min(times.values(), default=torch.inf):
                            parity.require(small.deviations())
                            times[tile] = taken
                except Exception as error:  # too large for this GPU, or wrong on it
                    print(f"{key} {tile}: {type(error).__name__}: {str(error)[:100]}", flush=True)
            if not times:
                break
            best = min(times, key=times.__getitem__)
            print(f"{key}: {best}, {times[best] * 1e3:.3f} ms on {spec.name}", flush=True)
            rows[key] = {"tile": best, "chosen by": f"timing {spec.name}"}
            save(gpu, rows)
        if time.monotonic() > end:
            return


def merge_into(path: Path, gpu: str, rows: Rows) -> None:
    """Starts from the package's table, so that the result can take its place."""
    table = json.loads((path if path.exists() else tiles.TABLE_PATH).read_text())
    table[gpu] = table.get(gpu, {}) | rows
    blocks = (
        f' "{name}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(row)}' for key, row in sorted(own.items()))
        + "\n }"
        for name, own in sorted(table.items())
    )
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
