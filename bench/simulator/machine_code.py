"""Reads what NVIDIA's assembler made of a kernel: its instructions, loops and resources."""

import functools
import re
import subprocess
from typing import NamedTuple

import networkx
import triton

from tsfast_kernels.integers import round_up

from .driver import GPUS, Kernel, Launch, usage
from .ptx import has_float_atomics

LEAST_WARPS = 8  # two for each scheduler
_KINDS = {
    "special": "MUFU",
    "product": "HMMA HGMMA IMMA",
    "global": "LDG LDGSTS STG",
    "atomic": "RED REDG ATOM ATOMG ATOMS",
    "shared": "LDS LDSM STS STSM",
    "shuffle": "SHFL",
    "barrier": "BAR",
}
_KIND_OF = {opcode: kind for kind, opcodes in _KINDS.items() for opcode in opcodes.split()}
_LINE = re.compile(r"//## File .*, line (\d+)")
_LABEL = re.compile(r"\.L_x_\d+")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@!?U?P\d\s+)?([\w.]+)(.*);")
_CONDITION = re.compile(r"U?P\d,|UR\d+,")


class Instruction(NamedTuple):
    opcode: str
    line: int  # of the PTX that it came from

    @property
    def kind(self) -> str | None:
        """Each of these stands for one instruction of the PTX, so its copies show unrolling."""
        return _KIND_OF.get(self.opcode.partition(".")[0])


class Resources(NamedTuple):
    registers: int  # of a thread
    spilled: int  # bytes of a thread
    resident_warps: int  # on a multiprocessor


def resources(launch: Launch) -> Resources:
    """Residency follows the rules of NVIDIA's occupancy calculator."""
    (gpu,) = re.findall(r"\.target (sm_\d+)", launch.kernel.ptx)
    registers, spilled = usage(launch.kernel.files[".cubin"].read_bytes())
    warps = launch.threads // 32
    most_programs, most_warps = (16, 48) if gpu == "sm_86" else (32, 64)
    by_registers = 4 * (16384 // (32 * round_up(registers, 8)))  # four schedulers, each with a file
    reserved = 1024  # bytes of shared memory for each program
    by_memory = (GPUS[gpu].shared_memory + reserved) // round_up(launch.shared + reserved, 128)
    programs = min(most_programs, by_memory, min(most_warps, by_registers) // warps)
    return Resources(registers, spilled, programs * warps)


def faults(launch: Launch) -> list[str]:
    """What no kernel of ours may do."""
    used = resources(launch)
    found = {
        f"spills {used.spilled} bytes": used.spilled > 0,
        f"has {used.resident_warps} resident warps": used.resident_warps < LEAST_WARPS,
        "adds floats atomically": has_float_atomics(launch.kernel.ptx),
    }
    return [f"{launch.kernel.name} {text}" for text, holds in found.items() if holds]


def loop_depths(edges: list[tuple[int, int]]) -> dict[int, int]:
    """How many loops hold each node of a control-flow graph that node 0 leads to, in order."""
    reached = networkx.descendants(networkx.DiGraph([(-1, 0), *edges]), -1)
    depths = dict.fromkeys(sorted(reached), 0)
    graphs = [[edge for edge in edges if edge[0] in reached]]
    while graphs:
        graph = graphs.pop()
        for loop in networkx.strongly_connected_components(networkx.DiGraph(graph)):
            inside = [(a, b) for a, b in graph if a in loop and b in loop]
            if inside:
                depths |= {node: depths[node] + 1 for node in loop}
                head = min((b for a, b in graph if a not in loop and b in loop), default=min(loop))
                graphs.append([(a, b) for a, b in inside if b != head])  # leaves the inner loops
    return depths


@functools.cache
def basic_blocks(kernel: Kernel) -> list[tuple[list[Instruction], int]]:
    """Each with its loop depth. Subroutines, and the detours of divergent warps, are left out."""
    blocks: list[list[Instruction]] = [[]]
    labels: dict[str, int] = {}
    jumps: list[tuple[int, str]] = []
    ends: set[int] = set()  # blocks that never go on to the next
    line = 0
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-gp", kernel.files[".cubin"]]
    for text in subprocess.check_output(command, text=True).splitlines():
        if found := _LINE.search(text):
            line = int(found[1])
        elif found := _LABEL.match(text):
            labels[found[0]] = len(blocks)
            blocks.append([])
        elif found := _INSTRUCTION.match(text):
            (guard, opcode, operands), here = found.groups(), len(blocks) - 1
            blocks[here].append(Instruction(opcode, line))
            # A call to a label is a far jump; one to a name is a subroutine.
            is_jump = opcode.startswith(("BRA", "CALL")) and "DIV" not in opcode
            targets = _LABEL.findall(operands) if is_jump else []
            if targets or opcode.startswith(("EXIT", "RET")):
                jumps += [(here, target) for target in targets]
                if not guard and not _CONDITION.search(operands):
                    ends.add(here)
                blocks.append([])
    if not line:
        raise RuntimeError("counting needs line information: unset TRITON_DISABLE_LINE_INFO")
    edges = [(n, labels[target]) for n, target in jumps]
    edges += [(n, n + 1) for n in range(len(blocks) - 1) if n not in ends]
    return [(blocks[n], depth) for n, depth in loop_depths(edges).items() if blocks[n]]
