"""The state of many threads that run in lock step: each register is an array over them."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .driver import Launch
from .memory import Array, Fault, Memory, SharedMemory, stamps_of

UNSIGNED: dict[int, Any] = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
# NumPy's type for each of PTX's. Those that it lacks are held as their bits.
TYPES: dict[str, Any] = {
    **{f"{letter}{8 * size}": UNSIGNED[size] for letter in "bu" for size in UNSIGNED},
    **{f"s{8 * size}": np.dtype(f"i{size}").type for size in UNSIGNED},
    **{"pred": np.bool_, "f32": np.float32, "f64": np.float64, "f16": np.uint16},
    **{"bf16": np.uint16, "f16x2": np.uint32, "bf16x2": np.uint32, "tf32": np.uint32},
}
_BYTES = {name: np.dtype(kind).itemsize for name, kind in TYPES.items()}
_NEVER_WRITTEN = 0xDEADBEEF_DEADBEEF

Handler = TypeVar("Handler", bound=Callable[..., None])
HANDLERS: dict[str, Callable[..., None]] = {}


def emulates(*names: str) -> Callable[[Handler], Handler]:
    """Registers a function of the threads, the instruction, and its operands."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def floats_of(bits: Array, kind: str) -> Array:
    """Of tf32 or a half type. Pairs come out one after the other."""
    if kind == "tf32":
        return (bits & 0xFFFFE000).view(np.float32)
    if kind.startswith("bf16"):
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return bits.view(np.float16).astype(np.float32)


def half_bits(x: Array, kind: str) -> Array:
    """Rounds to the nearest, and to even between two."""
    if kind.startswith("f16"):
        return x.astype(np.float16).view(np.uint16)
    bits = x.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(x), 0x7FFF, rounded).astype(np.uint16)


def _bits_of(name: str) -> int:
    """Of a literal, or of a register before its first write."""
    if re.match(r"%[a-z]+\d", name):
        return _NEVER_WRITTEN
    return int(name[2:], 16) if name[:2] in ("0f", "0d") else int(name.rstrip("U"), 0) % 2**64


class Copy(NamedTuple):
    """An asynchronous copy to shared memory that has not arrived yet."""

    addresses: Array
    values: Array
    threads: Array
    group: Array


class Threads:
    """The first `width` threads of each of `programs`. An instruction runs in those `on`."""

    def __init__(self, launch: Launch, memories: list[Memory], programs: Array, width: int) -> None:
        self.launch, self.width, self.count = launch, width, width * len(programs)
        self._memories, self._programs = memories, programs.astype(np.int64).repeat(width)
        self._slot, self._number = np.divmod(np.arange(self.count), width)
        self.lane = self._number % 32
        self._shared = SharedMemory(len(programs), launch.shared if width > 1 else 0)
        self.everyone = self.on = np.ones(self.count, bool)
        self._barriers = np.zeros(self.count, np.int64)
        self.stamps = stamps_of(self._programs, self._barriers, self._number // 32)
        self.copies: list[Copy] = []
        self.committed = np.zeros(self.count, np.int64)  # groups of copies
        special = {
            "%tid.x": self._number,
            "%ntid.x": launch.threads,
            "%laneid": self.lane,
            "%warpid": self._number // 32,
            "%ctaid.x": self._programs,
            "%nctaid.x": launch.programs,
            **dict.fromkeys(("%nctaid.y", "%nctaid.z"), 1),
            **dict.fromkeys(("global_smem", "%tid.y", "%tid.z", "%ctaid.y", "%ctaid.z"), 0),
        }
        self._registers = {name: np.full(self.count, x, np.uint32) for name, x in special.items()}

    def get(self, name: str, kind: str) -> Array:
        x = self._registers.get(name)
        if x is None:
            if name.startswith("!"):
                return ~self.get(name[1:], kind)
            x = self._registers[name] = np.full(self.count, _bits_of(name), np.uint64)
        if kind == "pred":
            return x if x.dtype == bool else x != 0
        return x.astype(UNSIGNED[_BYTES[kind]], copy=False).view(TYPES[kind])

    def number(self, name: str, kind: str) -> Array:
        """As `get`, with half types as floats."""
        bits = self.get(name, kind)
        return floats_of(bits, kind) if kind in HALVES else bits

    def vector(self, names: str | list[str], kind: str) -> Array:
        """`[threads, names]`"""
        return np.stack([self.get(name, kind) for name in listed(names)], 1)

    def put(self, name: str, x: Array) -> None:
        if x.dtype != bool:
            size = {"%rd": 8, "%rs": 2}.get(name[:3], 4) if name[:2] == "%r" else x.itemsize
            bits = x.view(UNSIGNED[x.itemsize]) if x.dtype.kind == "f" else x
            x = np.ascontiguousarray(bits, UNSIGNED[size])  # signed values extend their sign
        if self.on is not self.everyone and name in self._registers:
            x = np.where(self.on, x, self._registers[name].astype(x.dtype, copy=False))
        self._registers[name] = x

    def put_each(self, names: Iterable[str], values: Iterable[Array]) -> None:
        """Instructions may leave their last results unnamed."""
        for name, x in zip(names, values, strict=False):
            self.put(name, x)

    def pass_barrier(self) -> None:
        arrived = self.on.reshape(-1, self.width)
        if (arrived.any(1) != arrived.all(1)).any():
            raise Fault("a barrier that only some threads of a program reach")
        self._barriers += self.on
        self.stamps = stamps_of(self._programs, self._barriers, self._number // 32)

    def address(self, operand: str, space: str) -> Array:
        base, *offsets = operand.strip("[]").replace(" ", "").split("+")
        start = self.get(base, "s64" if space == "global" else "s32").astype(np.int64)
        return start + sum(int(offset, 0) for offset in offsets)

    def find(self, space: str, addresses: Array, size: int, who: Array) -> tuple[Memory, Array]:
        """The memory that the threads `who` reach at these addresses, and the addresses in it."""
        if space == "shared":
            return self._shared, self._shared.locate(addresses, size, self._slot[who])
        if space != "global":
            raise NotImplementedError(f"{space} memory is not emulated")
        for memory in self._memories:
            if memory.holds(int(addresses[0])):
                return memory, addresses
        raise Fault("an access outside every tensor of the launch")

    def load(self, space: str, addresses: Array, size: int, on: Array) -> Array:
        """`[threads, size]` bytes: zeros in threads that are not `on`."""
        values, who = np.zeros((self.count, size), np.uint8), np.flatnonzero(on)
        if len(who):
            memory, found = self.find(space, addresses[who], size, who)
            values[who] = memory.read(found, size, self.stamps[who])
        return values

    def store(self, space: str, addresses: Array, values: Array, on: Array) -> None:
        who = np.flatnonzero(on)
        if len(who):
            data = np.ascontiguousarray(values).view(np.uint8)[who]
            memory, found = self.find(space, addresses[who], data.shape[1], who)
            memory.write(found, data, self.stamps[who])


def listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
