"""The simulator finds what it is there to find, and launches reach the right compiled kernel."""

import gc
import weakref
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from bench.simulator import counter, driver, emulator, machine_code
from bench.simulator.memory import Fault
from tsfast_kernels.gpu.runtime import Launch, Tile, Varying, View


class Args(NamedTuple):
    x: View
    out_ptr: torch.Tensor
    size: int


class Constants(NamedTuple):
    KIND: str
    BLOCK: int = 512


@triton.jit
def probe(args, c: tl.constexpr):
    a = args
    n = tl.program_id(0) * c.BLOCK + tl.arange(0, c.BLOCK)
    x = tl.load(a.x.ptr + n * a.x.strides[0], n < a.size, 0.0)
    if c.KIND == "overrun":
        n += 1
    elif c.KIND == "collision":
        n %= c.BLOCK
    elif c.KIND == "assertion":
        tl.device_assert(x < 5, "too large")
    elif c.KIND == "atomic":
        tl.atomic_add(a.out_ptr + n, x, n < a.size)
    elif c.KIND == "exponentials":
        for _ in range(a.size // 100):
            x = tl.exp2(x)
    elif c.KIND == "normalised":
        x /= tl.sum(x)
    tl.store(a.out_ptr + n, x, (n < a.size) | (c.KIND == "overrun"))


def plan(x, kind="copy", size=None, block=512, warps=4):
    args = Args(View(x, x.stride()), x, len(x) if size is None else size)
    return Launch(
        probe, triton.cdiv(len(x), block), Tile(1, 1, warps), args, Constants(kind, block)
    )


def launched(launch, x, handle=emulator.run):
    """The result, and what `handle` made of the launch."""
    out = torch.empty(len(x), dtype=x.dtype)
    with driver.posing_as("sm_90"), driver.launches(handle) as results:
        launch(x=x, out=out)
    return out, *results


@pytest.mark.parametrize(
    ("kind", "message"),
    [("overrun", "out of bounds"), ("collision", "race"), ("assertion", "assert")],
)
def test_faults_are_found(kind, message):
    x = torch.arange(1024.0)
    with pytest.raises(Fault, match=message):
        launched(plan(x, kind), x)


def test_a_missing_barrier_is_found():
    def without_barriers(launch):
        kernel = driver.Kernel(launch.kernel.name, launch.kernel.files)
        kernel.__dict__["ptx"] = launch.kernel.ptx.replace("bar.sync", "bar.warp.sync")
        emulator.run(launch._replace(kernel=kernel))

    x = torch.rand(512)
    torch.testing.assert_close(launched(plan(x, "normalised"), x)[0], x / x.sum())
    with pytest.raises(Fault, match="race"):
        launched(plan(x, "normalised"), x, without_barriers)


def test_spills_and_float_atomics_are_found():
    x = torch.rand(1024)
    assert launched(plan(x), x, machine_code.faults)[1] == []
    assert launched(plan(x, "atomic"), x, machine_code.faults)[1] == [
        "probe adds floats atomically"
    ]
    crowded = plan(x, "normalised", block=2**16, warps=32)
    assert "spills" in launched(crowded, x, machine_code.faults)[1][0]


@pytest.mark.parametrize("size", [512, 2048, 3584])
def test_counts_follow_the_loops_however_they_are_unrolled(size):
    x = torch.zeros(size)
    _, counts = launched(
        plan(x, "exponentials", Varying(size)),
        x,
        lambda launch: counter.count(launch, counter.sampled_entries(launch)),
    )
    assert counts["exponential"] == pytest.approx(size * (size // 100), rel=0.15)


def test_one_plan_serves_every_type_and_alignment():
    launch = plan(torch.empty(1024))
    for dtype, start in (torch.float32, 0), (torch.float32, 1), (torch.bfloat16, 0):
        x = torch.randn(1030).to(dtype)[start : start + 1024]
        assert torch.equal(launched(launch, x)[0], x)


def test_varying_numbers_share_a_kernel_of_their_width():
    def run(launch):
        emulator.run(launch)
        return launch.kernel

    kernels = []
    for length, size in (1, 1), (16, 16), (700, 700), (512, 2**32 + 1):
        x = torch.randn(length)
        out, kernel = launched(plan(x, size=Varying(size)), x, run)
        assert torch.equal(out, x)
        kernels.append(kernel)
    assert kernels[0] is kernels[1] is kernels[2] is not kernels[3]


def test_a_plan_keeps_no_tensor():
    x = torch.zeros(8)
    launch, alive = plan(x), weakref.ref(x)
    launched(launch, x)
    del x
    gc.collect()
    assert alive() is None
