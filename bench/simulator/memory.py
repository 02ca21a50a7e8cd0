"""Memory that checks bounds and alignment, and finds accesses that no barrier orders.

Each byte keeps the stamp of its last writer. A stamp packs a program, how many barriers it has
passed, and a warp.
"""

import ctypes
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

SEVERAL_WARPS = 255
POISON = 0xFF  # a NaN in every floating-point type


class Fault(RuntimeError):
    """What would crash on a GPU, or give results that depend on timing."""


def stamps_of(programs: Array, barriers: Array, warps: Array) -> Array:
    return programs << 32 | (barriers + 1) << 8 | warps


def _unordered(earlier: Array, stamps: Array) -> Array:
    difference = earlier ^ stamps
    other_program, other_warp = difference >= 2**32, (difference > 0) & (difference < 2**8)
    return (earlier != 0) & (other_program | other_warp)


class Memory:
    """Accesses are `size` bytes at each of `addresses`, by threads with these `stamps`."""

    def __init__(self, data: Array, base: int) -> None:
        self.data, self.base = data, base
        self._written: Array | None = None

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> "Memory":
        buffer = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
        return cls(np.ctypeslib.as_array(buffer), storage.data_ptr())

    def holds(self, address: int) -> bool:
        return self.base <= address < self.base + len(self.data)

    def units(self, array: Array, size: int) -> Array:
        """A view of one value a byte as `[aligned units, size]`."""
        skipped = -self.base % size
        return array[skipped : len(array) - (len(array) - skipped) % size].reshape(-1, size)

    def places(self, addresses: Array, size: int) -> Array:
        """Among the `units`."""
        if (addresses & (size - 1)).any():
            raise Fault(f"a misaligned access of {size} bytes")
        if addresses.min() < self.base or addresses.max() + size > self.base + len(self.data):
            raise Fault("an access out of bounds")
        return (addresses - self.base) // size

    def read(self, addresses: Array, size: int, stamps: Array) -> Array:
        at = self.places(addresses, size)
        if self._written is not None:
            writers = self.units(self._written, size).take(at, 0)
            if _unordered(writers, stamps[:, None]).any():
                raise Fault("a race: a read after another warp's write")
        return self.units(self.data, size).take(at, 0)

    def write(self, addresses: Array, values: Array, stamps: Array) -> Array:
        """Returns which bytes changed. Several warps may store the same value."""
        size = values.shape[1]
        if self._written is None:
            self._written = np.zeros(len(self.data), np.int64)
        at = self.places(addresses, size)
        data, writers = self.units(self.data, size), self.units(self._written, size)
        changes = data.take(at, 0) != values
        if (_unordered(writers.take(at, 0), stamps[:, None]) & changes).any():
            raise Fault("a race: a write after another warp's write")
        data[at], writers[at] = values, stamps[:, None]
        if (data.take(at, 0) != values).any():
            raise Fault("a race: threads write different values to one place")
        return changes


class SharedMemory(Memory):
    """That of several programs, end to end. It keeps the last reader too.

    Global memory cannot: Triton has warps load copies of a value that they never use.
    """

    def __init__(self, programs: int, size: int) -> None:
        self.size, self.stride = size, size + -size % 16
        super().__init__(np.full(programs * self.stride, POISON, np.uint8), 0)
        self._read = np.zeros(len(self.data), np.int64)

    def locate(self, addresses: Array, size: int, programs: Array) -> Array:
        if addresses.min() < 0 or addresses.max() + size > self.size:
            raise Fault("an access outside the shared memory")
        return addresses + programs * self.stride

    def read(self, addresses: Array, size: int, stamps: Array) -> Array:
        values = super().read(addresses, size, stamps)
        at, readers, own = addresses // size, self.units(self._read, size), stamps[:, None]
        earlier = _unordered(readers.take(at, 0), own).any(1)
        readers[at] = own
        several = earlier | (readers[at, 0] != stamps)
        readers[at[several]] = own[several] | SEVERAL_WARPS
        return values

    def write(self, addresses: Array, values: Array, stamps: Array) -> Array:
        changes, size = super().write(addresses, values, stamps), values.shape[1]
        readers = self.units(self._read, size).take(addresses // size, 0)
        if (_unordered(readers, stamps[:, None]) & changes).any():
            raise Fault("a race: a write after another warp's read")
        return changes
