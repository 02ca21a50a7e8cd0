"""What the compiler shows of the Triton kernels, for GPUs that need not be there.

Ops are called on CPU tensors through their real launchers, which compile instead of running.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

import tsfast
from tsfast.diagnostics.cases import Case, Where
from tsfast.ops.encoder import activation_dropout, dropout_add_norm
from tsfast_kernels.gpu.runtime import GPUS, Compiled, rehearse

from .shapes import OPS, Spec

# Name, dtype, and torch's precision for fp32 products.
ARITHMETIC = {
    "fp32": (torch.float32, "highest"),
    "tf32": (torch.float32, "high"),
    "bf16": (torch.bfloat16, "highest"),
}
_MULTIPLIES = ("attention", "patch_embed")


class Evidence(NamedTuple):
    kernel: str
    programs: int
    shared: int  # bytes
    registers: int | None  # these are read from NVIDIA's machine code
    spilled: int | None  # bytes
    tensor_cores: bool
    wide_access: bool  # of 16 bytes
    float_atomics: bool


def examine(compiled: Compiled) -> Evidence:
    kernel = compiled.kernel
    registers = spilled = None
    if "ptx" in kernel.asm:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True
            )
        registers, spilled = (
            int(re.findall(rf"{field}:(\d+)", usage)[0]) for field in ("REG", "STACK")
        )
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return Evidence(
        kernel.name,
        compiled.programs,
        kernel.metadata.shared,
        registers,
        spilled,
        tensor_cores=bool(re.search(r"wgmma|mma\.sync|v_mfma", code)),
        wide_access=bool(
            re.search(r"(ld|st)\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.c[ag].*0x10|dwordx4", code)
        ),
        float_atomics=bool(re.search(r"(atom|red)\.\S*add\S*\.b?f\d\d|atomic_(pk_)?add_b?f", code)),
    )


def compile_calls(gpu: str, arithmetic: str, call: Callable[[Where], object]) -> list[Evidence]:
    dtype, precision = ARITHMETIC[arithmetic]
    torch.set_float32_matmul_precision(precision)
    with rehearse(gpu) as compiled, tsfast.use_backend("triton"):
        call(Where("cpu", dtype))
    return [examine(one) for one in {one.kernel.hash: one for one in compiled}.values()]


def both_passes(case: Case) -> None:
    outs = case.ours(**case.inputs)
    outs = outs if isinstance(outs, tuple) else (outs,)
    torch.autograd.backward(outs, [torch.empty_like(out) for out in outs])


def benchmark_calls(arithmetic: str) -> Iterator[tuple[Spec, Callable[[Where], object]]]:
    for spec in OPS:
        if (
            spec.backward
            and not spec.gpu_only
            and (arithmetic != "tf32" or spec.family in ("attention", "patches"))
        ):
            yield spec, lambda on, spec=spec: both_passes(spec.build(on))  # type: ignore[misc]


def _other_branches(on: Where) -> None:
    """Calls that reach what the benchmark shapes do not, with sizes of 1, which Triton folds."""

    def run(op: Any, *args: Any, **options: Any) -> None:
        op(*args, **options).float().sum().backward()

    def heads(*shape: int) -> list[torch.Tensor]:
        return [on.randn(*shape) for _ in "qkv"]

    tables = {"rel_bias": on.parameter(1, 9), "enhance_rel_bias": on.parameter(2, 1)}
    run(
        tsfast.attention,
        *heads(1, 2, 200, 128),
        torch.ones(200, dtype=torch.bool),
        0.1,
        True,
        **tables,
    )
    run(
        tsfast.attention,
        *heads(2, 1, 40, 256),
        on.parameter(2, 1, 1, 40),
        enhance_bias=on.parameter(40, 1),
    )
    run(
        tsfast.attention,
        *heads(1, 1, 1, 1),
        on.randn(1, 1),
        rel_bias=on.parameter(1, 3),
        q_offset=1,
    )
    rates = torch.full((9000, 1, 3), 0.5, requires_grad=True)
    run(
        tsfast.ema,
        on.randn(2, 9000, 5, 1),
        rates,
        dim=1,
        initial=on.randn(2, 5, 3),
        ignore_nan=True,
    )
    run(tsfast.ema, on.randn(1, 1), 0.5)
    x, index = on.randn(1, 300), torch.zeros(1, 1, dtype=torch.int64)
    run(tsfast.patch_embed, x, on.randn(1, 130), stride=1)
    run(tsfast.patch_loss, on.randn(1, 1, 1), x, index, valid=x > 0)
    scales = tsfast.nn.GatedEMAEmbedding(20, (0.2, 0.5, 0.8), learn_alpha=True)
    run(scales, torch.randn(2, 5))
    run(activation_dropout, on.randn(3, 1), 0.1, "relu")
    run(
        dropout_add_norm,
        on.randn(1, 4096),
        on.parameter(1, 4096),
        on.parameter(4096),
        None,
        0.1,
        1e-5,
    )


def check_fits(gpu: str, arithmetic: str) -> list[str]:
    """Compiles every kernel, and returns their names. Each must fit the GPU's shared memory."""
    wanted = (
        "[224, 8, 96, 16], relative, d",
        "[32, 8, 7, 64], enhanced, d",
        "[4, 8, 862, 64], enhanced, d",
        "[1656,",
        "[224, 96",
    )
    calls = [call for spec, call in benchmark_calls(arithmetic) if spec.label.startswith(wanted)]
    found = [
        one for call in (*calls, _other_branches) for one in compile_calls(gpu, arithmetic, call)
    ]
    for one in found:
        if one.shared > GPUS[gpu].shared_memory:
            raise AssertionError(f"{one.kernel} needs {one.shared} bytes of shared memory on {gpu}")
        if one.float_atomics:
            raise AssertionError(f"{one.kernel} adds floats atomically on {gpu}")
    return sorted({one.kernel for one in found})


def report(gpus: list[str], arithmetics: list[str], family: str = "") -> int:
    """Prints a row for each kernel of each benchmark shape; returns how many miss a requirement."""
    print(f"Triton {triton.__version__}\n")
    print(
        "| GPU | Arithmetic | Case | Kernel | Programs | Shared KiB | Registers "
        "| Spilled | Tensor cores | 16 bytes | Faults |"
    )
    print("|---" * 11 + "|")
    faulty = 0
    for gpu in gpus:
        for arithmetic in arithmetics:
            for spec, call in benchmark_calls(arithmetic):
                for one in (
                    compile_calls(gpu, arithmetic, call) if spec.name.startswith(family) else ()
                ):
                    faults = {
                        "spills": one.spilled,
                        "shared memory": one.shared > GPUS[gpu].shared_memory,
                        "atomics": one.float_atomics,
                        "no tensor cores": one.kernel.startswith(_MULTIPLIES)
                        and arithmetic != "fp32"
                        and not one.tensor_cores,
                    }
                    named = ", ".join(name for name, fault in faults.items() if fault)
                    faulty += bool(named)
                    flags = (
                        "yes" if flag else "no" for flag in (one.tensor_cores, one.wide_access)
                    )
                    cells = (
                        gpu,
                        arithmetic,
                        spec.name,
                        one.kernel,
                        one.programs,
                        one.shared // 1024,
                        one.registers,
                        one.spilled,
                        *flags,
                        named,
                    )
                    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return faulty
