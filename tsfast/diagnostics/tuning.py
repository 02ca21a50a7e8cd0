"""Choosing the GPU kernels' tiles by timing them."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from tsfast_kernels.gpu import tiles
from tsfast_kernels.gpu.runtime import Tile, gpu_of

from . import cases, parity
from .cases import Case, Where
from .timing import race

Build = Callable[[Where], Case]

_LEAST_GAIN = 1.02  # any less may be noise
_MOST_MOVES = 3


class Workload(NamedTuple):
    timed: Build  # large enough for the kernels to outlast their launches
    checked: tuple[Build, ...]  # small cases of the same classes


class Choice(NamedTuple):
    key: str
    before: Tile
    after: Tile
    speed_up: float  # of the workload's forward and backward pass


def _attention(batch: int, heads: int, tokens: int, size: int, bias: str, p: float) -> Workload:
    def build(on: Where, samples: int) -> Case:
        return cases.attention_case(on, (samples, heads, tokens, size), bias, p)

    def masked(on: Where) -> Case:
        case, is_present = build(on, 1), torch.arange(tokens, device=on.device) % 5 != 1
        case.inputs |= {"attn_mask": is_present, "is_causal": True}
        return case

    return Workload(lambda on: build(on, batch), (lambda on: build(on, 1), masked))


def _by_rows(build: Callable[[Where, int], Case], rows: int) -> Workload:
    return Workload(lambda on: build(on, rows), (lambda on: build(on, 9),))


WORKLOADS = (
    _attention(2048, 8, 96, 16, "relative", 0.1),
    _attention(2048, 8, 96, 16, "relative", 0.0),
    _attention(1024, 4, 168, 24, "relative", 0.1),
    _attention(128, 8, 321, 64, "enhanced", 0.1),
    _attention(8, 8, 2048, 16, "relative", 0.0),
    _by_rows(lambda on, rows: cases.ema_case(on, (rows, 8192)), 8192),
    _by_rows(lambda on, rows: cases.ema_case(on, (rows, 720, 321), "learned"), 256),
    _by_rows(lambda on, rows: cases.patch_case(on, rows, 2016, 12, 12, 96), 16384),
    _by_rows(lambda on, rows: cases.gated_case(on, rows, 96, 128), 4096),
    _by_rows(lambda on, rows: cases.encoder_case(on, (rows, 96, 128), 8, 256), 1024),
)


def neighbours(tile: Tile) -> list[Tile]:
    """Those that differ in one field, by one step."""
    steps = [("stages", tile.stages - 1), ("stages", tile.stages + 1)]
    for field in ("warps", "columns", "rows"):
        size = getattr(tile, field)
        steps += [(field, size // 2), (field, size * 2)] if size > 1 or field == "warps" else []
    found = [tile._replace(**{field: size}) for field, size in reversed(steps) if size > 0]
    return [one for one in found if one.warps <= 16]


def _using(key: str, tile: Tile) -> contextlib.AbstractContextManager[None]:
    return tiles.override({key: tile}.get)


def speed_up(call: Callable[[], object], key: str, old: Tile, new: Tile) -> float:
    """The median of a few turns, since a GPU's clock drifts."""

    def seconds(tile: Tile) -> float:
        with _using(key, tile):
            return min(race({key: call}, 0.0, 2)[key])

    return statistics.median(seconds(old) / seconds(new) for _ in range(3))


def _gain(call: Callable[[], object], checked: list[Case], key: str, old: Tile, new: Tile) -> float:
    """Zero for a tile that is too slow, does not compile, does not fit, or gives wrong results."""
    try:
        gain = speed_up(call, key, old, new)
        if gain < _LEAST_GAIN:
            return 0.0
        with _using(key, new):
            for case in checked:
                parity.require(case.deviations())
    except torch.AcceleratorError:  # nothing more can run in this process
        raise
    except Exception:
        return 0.0
    return gain


def _climb(call: Callable[[], object], checked: list[Case], key: str, start: Tile) -> Choice:
    best, total, tried = start, 1.0, {start}
    for _ in range(_MOST_MOVES):
        fresh = [tile for tile in neighbours(best) if tile not in tried]
        tried.update(fresh)
        gains = {tile: _gain(call, checked, key, best, tile) for tile in fresh}
        if not any(gains.values()):
            break
        best = max(gains, key=gains.__getitem__)
        total *= gains[best]
    return Choice(key, start, best, total)


def tune(places: Iterable[Where], workloads: Iterable[Workload] = WORKLOADS) -> Iterator[Choice]:
    """Tunes each class of shapes on the first workload that uses it, and stores it at once."""
    done: set[str] = set()
    for on in places:
        gpu = gpu_of(torch.empty(0, device=on.device))
        for workload in workloads:
            timed, checked = workload.timed(on), [build(on) for build in workload.checked]
            call, used = timed.call(timed.ours), dict[str, Tile]()
            with tiles.override(used.setdefault):
                call()
            for key in [key for key in used if key not in done]:
                done.add(key)
                choice = _climb(call, checked, key, used[key])
                tiles.keep(gpu, key, choice.after)
                yield choice
