"""Counts the machine instructions that a launch would issue.

The emulator shows how often each line of the PTX runs, and the assembler's line table leads from
there to the machine code. A tensor-core product or an atomic is one instruction like any other,
and the assembler's subroutines, such as 64-bit division, are left out.
"""

import collections
import re
import statistics
from typing import NamedTuple

import numpy as np

from . import emulator, machine_code, ptx
from .driver import Launch
from .memory import Array
from .threads import Threads

_SAMPLED_THREADS = 2**16
_THREAD_NUMBERS = {"%tid.x", "%laneid", "%warpid"}


class _Line(NamedTuple):
    warps: float  # that ran it
    depth: int  # in loops


def _names(*operands: object) -> set[str]:
    return set(re.findall(r"%?[a-zA-Z_][\w.]*", " ".join(map(str, operands))))


def _steering(blocks: list[ptx.Block]) -> tuple[list[ptx.Block], set[str]]:
    """The blocks with only the instructions that some jump depends on, and their registers."""
    writers = collections.defaultdict(list)
    for op in (op for block in blocks for op in block.code):
        if op.operands and op.operands[0][0] != "[":
            for name in _names(op.operands[0]):
                writers[name].append(op)
    unvisited = _names(*(block.jump.guard or "" for block in blocks if block.jump))
    needed: set[str] = set()
    kept: set[int] = set()
    while unvisited:
        needed.add(name := unvisited.pop())
        for op in writers[name]:
            kept.add(id(op))
            unvisited |= _names(op.guard or "", *op.operands) - needed
    return [b._replace(code=[op for op in b.code if id(op) in kept]) for b in blocks], needed


def sampled_entries(launch: Launch) -> Array:
    """How many warps enter each block of the PTX, from all programs or a fixed sample of them.

    Only what steers the jumps is run, where that is possible, so results are left unwritten.
    """
    blocks, registers = _steering(ptx.parse(launch.kernel.ptx))
    code = [op for block in blocks for op in block.code]
    order = np.random.default_rng(0).permutation(launch.programs)
    if any(op.space == "shared" or op.name in ("mma", "wgmma", "atom") for op in code):
        programs = order[: emulator.THREADS_AT_ONCE // launch.threads]
        return emulator.run(launch, programs) * launch.programs / len(programs)
    exchanges = any(op.name in ("shfl", "redux") for op in code)
    width = launch.threads if exchanges or registers & _THREAD_NUMBERS else 1
    programs = order[: _SAMPLED_THREADS // width]
    entries = emulator.follow(
        Threads(launch, emulator.memories_of(launch), programs, width), blocks
    )
    warps_each = launch.threads // 32 if width == 1 else 1
    return entries * warps_each * launch.programs / len(programs)


def _runs_of(
    code: list[machine_code.Instruction],
    depth: int,
    lines: dict[int, _Line],
    copies: collections.Counter[machine_code.Instruction],
) -> float | None:
    """How many warps run a block of machine code.

    The assembler moves, copies and predicates instructions, so those of the block vote. Any that
    it has hoisted out of a loop abstain.
    """

    def votes(op: machine_code.Instruction) -> bool:
        stays_put = op.kind in ("product", "barrier") or copies[op] > 1
        return op.line in lines and (lines[op.line].depth <= depth or stays_put)

    voters = list(filter(votes, code))
    if not voters:
        return None
    anchors = [op for op in voters if op.kind]
    unrolled = statistics.median_low([copies[op] for op in anchors] or [1])
    majority = statistics.median_low(lines[op.line].warps for op in voters) / unrolled
    return max([majority, *(lines[op.line].warps / copies[op] for op in anchors)])


def count(launch: Launch, entries: Array) -> dict[str, float]:
    """Threads' instructions: "all", "exponential", and the kinds of `machine_code`."""
    blocks = ptx.parse(launch.kernel.ptx)
    depths = machine_code.loop_depths(ptx.edges(blocks))
    lines = {
        op.line: _Line(float(entries[n]), depths.get(n, 0))
        for n, block in enumerate(blocks)
        for op in (*block.code, block.jump)
        if op is not None
    }
    assembled = machine_code.basic_blocks(launch.kernel)
    copies = collections.Counter(op for code, _ in assembled for op in code if op.kind)
    counts: dict[str, float] = collections.defaultdict(float)
    latest: dict[int, float] = collections.defaultdict(float)  # stands in where nothing votes
    for code, depth in assembled:
        if (runs := _runs_of(code, depth, lines, copies)) is not None:
            latest[depth] = runs
        for op in code:
            kind = "exponential" if op.opcode.startswith("MUFU.EX2") else op.kind or "other"
            counts[kind] += 32 * latest[depth]
    counts["all"] = sum(counts.values())
    return counts
