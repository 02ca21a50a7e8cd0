"""Tile choice: a pure function of the GPU and a class of shapes, so no call starts a search.

Each launcher has a rule. Tiles that `tsfast check --tune` has timed on this model of GPU, with
these kernels and this Triton, take its place.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import triton

from ..plans import forget_plans
from .runtime import Gpu, Tile

_overrides: list[Callable[[str, Tile], Tile]] = []


def tuned_path(gpu: Gpu) -> Path:
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
    digest = hashlib.sha256(sources + triton.__version__.encode()).hexdigest()[:12]
    model = re.sub(r"\W+", "-", gpu.model or gpu.name)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "tsfast", f"tiles-{model}-{digest}.json")


@functools.cache
def tuned(gpu: Gpu) -> dict[str, Tile]:
    path = tuned_path(gpu)
    try:
        rows = json.loads(path.read_bytes())
        return {key: Tile(*map(int, sizes)) for key, sizes in rows.items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        warnings.warn(f"the tuned tiles in {path} are ignored: {error}", stacklevel=2)
        return {}


def keep(gpu: Gpu, key: str, tile: Tile) -> None:
    """From now on, and in later processes, that class gets this tile."""
    path = tuned_path(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(tuned(gpu) | {key: tile}))
    draft.replace(path)
    tuned.cache_clear()
    forget_plans()


def choose(gpu: Gpu, key: str, rule: Tile) -> Tile:
    tile = tuned(gpu).get(key, rule)
    return _overrides[-1](key, tile) if _overrides else tile


@contextlib.contextmanager
def override(replace: Callable[[str, Tile], Tile]) -> Iterator[None]:
    """For tuning and tests: `replace(key, tile)` has the last word."""
    _overrides.append(replace)
    forget_plans()
    try:
        yield
    finally:
        _overrides.pop()
        forget_plans()
