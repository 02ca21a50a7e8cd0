"""Runs a launch from its PTX, on the CPU tensors that it was given.

It raises a `Fault` for an access that is out of bounds or misaligned, a race, a divergent barrier
or a failed assertion. It models PTX: neither the assembler nor the hardware.
"""

import numpy as np

from . import arithmetic, matrices, transfers  # noqa: F401 - they register their instructions
from .driver import Launch
from .memory import Array, Memory
from .ptx import Block, Instruction, parse
from .threads import HANDLERS, Threads

THREADS_AT_ONCE = 4096  # NumPy's overhead is spread over these; their registers take some 100 MB


def _guarded(t: Threads, op: Instruction, present: Array) -> Array:
    return present & t.get(op.guard, "pred") if op.guard else present


def _execute(t: Threads, op: Instruction, present: Array) -> None:
    t.on = _guarded(t, op, present)
    try:
        if op.name not in HANDLERS:
            raise NotImplementedError(f"{op.name} is not emulated")
        HANDLERS[op.name](t, op, *op.operands)
    except Exception as error:
        opcode = ".".join([op.name, *op.modifiers])
        error.add_note(f"in {t.launch.kernel.name}, at {op.source}: {opcode}")
        raise


@np.errstate(all="ignore")
def follow(t: Threads, blocks: list[Block]) -> Array:
    """Returns how many warps entered each block. Threads that are behind go first."""
    waiting, entries = {0: t.everyone}, np.zeros(len(blocks))
    # The compiler puts the blocks of failed assertions last, beyond the barriers that await them.
    traps = {n for n, block in enumerate(blocks) if block.code and block.code[0].name == "trap"}
    while waiting:
        at = min(waiting.keys() & traps or waiting)
        present, block = waiting.pop(at), blocks[at]
        present = t.everyone if present.all() else present
        entries[at] += present.reshape(-1, min(32, t.width)).any(1).sum()
        for op in block.code:
            _execute(t, op, present)
        jumps = _guarded(t, block.jump, present) if block.jump else ~t.everyone
        for place, threads in ((at + 1, present & ~jumps), (block.target, jumps)):
            if place is not None and threads.any():
                waiting[place] = waiting.get(place, False) | threads
    return entries


def memories_of(launch: Launch) -> list[Memory]:
    storages = {storage.data_ptr(): storage for storage in launch.storages if storage.nbytes()}
    return [Memory.of(storage) for storage in storages.values()]


def run(launch: Launch, programs: Array | None = None) -> Array:
    """Runs all programs, or these. Returns how many warps entered each block of the PTX."""
    programs = np.arange(launch.programs) if programs is None else programs
    blocks, memories = parse(launch.kernel.ptx), memories_of(launch)
    entries, together = np.zeros(len(blocks)), THREADS_AT_ONCE // launch.threads
    for first in range(0, len(programs), together):
        threads = Threads(launch, memories, programs[first : first + together], launch.threads)
        entries += follow(threads, blocks)
    return entries
