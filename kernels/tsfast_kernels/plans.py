"""A launcher's decisions, taken once for each geometry of its arguments.

Tiles, grids, strides and sizes take longer to work out than a small kernel takes to run. They
depend on the shapes, strides, types and devices of the tensors, and never on their values.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

from torch import Tensor

CAPACITY = 1024  # plans of one builder

Builder = TypeVar("Builder", bound=Callable[..., Any])
_PLAIN = frozenset({type(None), bool, int, str})
_caches: list[dict[Hashable, Any]] = []


def geometry(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """A key that holds no tensor. Tuples and lists are looked into; all else stands for itself."""
    key: list[Hashable] = []
    for value in values:
        if type(value) in _PLAIN:
            key.append(value)
        elif isinstance(value, Tensor):
            key.append((value.shape, value.stride(), value.dtype, value.device))
        elif isinstance(value, float):
            key.append(value.hex())  # NaN differs from itself, and -0.0 equals 0.0
        elif isinstance(value, (tuple, list)):
            key.append(geometry(value))
        else:
            key.append(value)
    return tuple(key)


def by_geometry(settings: Callable[[], Hashable] = tuple) -> Callable[[Builder], Builder]:
    """Caches a function of positional arguments. What it returns must hold none of the tensors.

    `settings()` gives whatever else the plan depends on, such as the number of threads.
    """

    def decorate(build: Builder) -> Builder:
        plans: dict[Hashable, Any] = {}
        _caches.append(plans)

        @functools.wraps(build)
        def cached(*args: Any) -> Any:
            key = settings(), geometry(args)
            plan = plans.get(key)
            if plan is None:
                if len(plans) >= CAPACITY:
                    plans.clear()  # one step, so threads need no lock; plans are quick to remake
                plan = plans[key] = build(*args)
            return plan

        return cast(Builder, cached)

    return decorate


def forget_plans() -> None:
    for plans in _caches:
        plans.clear()
