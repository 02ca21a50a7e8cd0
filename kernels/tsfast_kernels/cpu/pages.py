"""Huge pages for large results, as NumPy asks for them for its arrays.

torch's large tensors come fresh from the system, and faulting them in 4 KiB at a time takes
several times as long as a kernel that only streams through them.
"""

import ctypes
import mmap
import sys

from torch import Tensor

LARGE = 4 << 20  # bytes
_HUGE_PAGE = 2 << 20


def prefer_huge_pages(x: Tensor) -> None:
    """A hint on the memory of `x`, which has not been written yet. The system may ignore it."""
    if sys.platform == "linux":
        storage = x.untyped_storage()
        start = storage.data_ptr() + -storage.data_ptr() % _HUGE_PAGE
        size = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(start, size, mmap.MADV_HUGEPAGE)


if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
