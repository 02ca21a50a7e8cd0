"""A cache that fails, or a Numba whose private parts have moved, costs time and nothing else."""

import importlib
import logging
import os
import resource
import subprocess
import sys

import numba
import pytest
from numba import types

from tsfast_kernels.cpu import compiler


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiler._report_no_cache.cache_clear()
    return tmp_path


def compiled():
    def triple(x):
        return 3 * x

    compiler.compile_kernel(triple, types.int64(types.int64))
    assert triple.compiled.ctypes(14) == 42
    return triple.compiled


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_cache_is_mended(cache, suffix, kept):
    assert [compiled().cache_hits for _ in range(2)] == [0, 1]
    (path,) = cache.glob(f"*/*.{suffix}")
    os.truncate(path, int(kept * path.stat().st_size))
    assert [compiled().cache_hits for _ in range(2)] == [0, 1]


def test_a_full_disk(cache, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        compiled()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "NUMBA_CACHE_DIR" in caplog.text
    assert [compiled().cache_hits for _ in range(2)] == [0, 1]


def test_no_folder_can_be_written(cache, monkeypatch, caplog):
    def refuse(*args, **options):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(os, "makedirs", refuse)
    assert [compiled().cache_hits for _ in range(2)] == [0, 0]
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_kernel_is_keyed_on_the_sources_that_it_uses():
    for family in ("attention", "ema"):
        importlib.import_module(f"tsfast_kernels.cpu.{family}")
    names = compiler.modules_behind("tsfast_kernels.cpu.attention.forward_pass")
    used = {name.removeprefix("tsfast_kernels.") for name in names}
    assert {"cpu.attention.blocks", "cpu.matrix", "cpu.simd", "cpu.internals", "dropout"} <= used
    assert not any("ema" in name or "gpu" in name for name in used)


def test_numbas_private_parts_are_where_we_expect_them():
    assert importlib.import_module("tsfast_kernels.cpu.internals") is compiler.internals


@pytest.mark.slow
def test_kernels_compile_without_them(tmp_path):
    code = """
import sys, torch, tsfast
sys.modules["tsfast_kernels.cpu.internals"] = None
x = torch.randn(2, 2, 20, 8)
torch.testing.assert_close(tsfast.ema(x, 0.3), tsfast.reference.ema(x, 0.3))
torch.testing.assert_close(tsfast.attention(x, x, x), tsfast.reference.attention(x, x, x))
assert sys.modules["tsfast_kernels.cpu.compiler"].internals is None
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
