"""Tile choice: a pure function of the GPU and a class of shapes, so no call starts a search.

Each launcher has a rule. `tiles.json`, which `python -m bench sweep` writes, overrides it for the
classes that it lists.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from ..plans import forget_plans
from .runtime import Gpu, Tile

TABLE_PATH = Path(__file__).with_name("tiles.json")
_TABLE = {
    gpu: {key: Tile(*row["tile"]) for key, row in rows.items()}
    for gpu, rows in json.loads(TABLE_PATH.read_text()).items()
}
_overrides: list[Callable[[str, Tile], Tile]] = []


def choose(gpu: Gpu, key: str, rule: Tile) -> Tile:
    tile = _TABLE.get(gpu.name, {}).get(key, rule)
    return _overrides[-1](key, tile) if _overrides else tile


@contextlib.contextmanager
def override(replace: Callable[[str, Tile], Tile]) -> Iterator[None]:
    """For sweeps and tests: `replace(key, tile)` has the last word."""
    _overrides.append(replace)
    forget_plans()
    try:
        yield
    finally:
        _overrides.pop()
        forget_plans()
