"""The conditions that a row was measured under."""

import ctypes
import functools
import os
import platform
import subprocess
from importlib import metadata

import torch

from . import ROOT
from .rows import Row

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_memory() -> None:
    """Stops glibc from returning freed memory to the system, here and in child processes.

    Otherwise a ratio mostly measures the page faults of whoever has the larger temporaries.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_="64000000000")


@functools.cache
def _software() -> Row:
    installed = {dist.metadata["Name"]: dist.version for dist in metadata.distributions()}
    try:
        commit = subprocess.check_output(
            ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        commit = None
    versions = {name: installed.get(name) for name in ("torch", "triton", "numba")}
    return {"versions": versions, "commit": commit}


def environment(device: str) -> Row:
    """The fields that every stored row ends with."""
    if device == "cuda":
        return {"device": device, "hardware": torch.cuda.get_device_name(), **_software()}
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return {
        "device": device,
        "hardware": f"{cpu}, {vectors}, {threads} threads",
        "allocator": "keeping" if os.environ.get("MALLOC_MMAP_MAX_") == "0" else "default",
        **_software(),
    }
