"""Instructions that move values between threads and memories."""

import functools
import re
from typing import Any

import numpy as np

from .arithmetic import FUNCTIONS, Function
from .memory import POISON, Fault
from .ptx import Instruction
from .threads import TYPES, Copy, Threads, emulates, listed


@emulates("ld")
def _load(t: Threads, op: Instruction, out: Any, place: str, policy: str = "") -> None:
    names = listed(out)
    if op.space == "param":
        ((number, offset),) = re.findall(r"_(\d+)(?:\+(\d+))?\]", place)
        bits = t.launch.parameters[int(number)] >> 8 * int(offset or 0)
        data = np.full((t.count, 1), bits, np.uint64).view(np.uint8)
    else:
        size = len(names) * int(op.type[1:]) // 8
        data = t.load(op.space, t.address(place, op.space), size, t.on)
    t.put_each(names, data.view(TYPES[op.type]).T)


@emulates("st")
def _store(t: Threads, op: Instruction, place: str, values: Any, policy: str = "") -> None:
    t.store(op.space, t.address(place, op.space), t.vector(values, op.type), t.on)


@emulates("atom", "red")
def _atomic(t: Threads, op: Instruction, *operands: str) -> None:
    """One thread after another. Atomics take no part in the search for races."""
    *out, place, operand = operands
    functions: dict[str, Function] = {**FUNCTIONS, "exch": lambda old, new: new}
    (function,) = (functions[name] for name in op.modifiers if name in functions)
    values, who = t.get(operand, op.type), np.flatnonzero(t.on)
    old, size = np.zeros_like(values), values.itemsize
    if len(who):
        memory, addresses = t.find(op.space, t.address(place, op.space)[who], size, who)
        cells = memory.units(memory.data, size).view(values.dtype)[:, 0]
        for thread, at in zip(who, memory.places(addresses, size), strict=True):
            old[thread] = cells[at]
            cells[at] = function(cells[at], values[thread])
    t.put_each(out, [old])


def _await_copies(t: Threads, groups_left: int) -> None:
    pending = []
    for copy in t.copies:
        arrives = copy.threads & t.on & (copy.group < t.committed - groups_left)
        t.store("shared", copy.addresses, copy.values, arrives)
        pending.append(copy._replace(threads=copy.threads & ~arrives))
    t.copies = [copy for copy in pending if copy.threads.any()]


@emulates("cp")
def _copy(t: Threads, op: Instruction, *operands: str) -> None:
    """The target holds poison until its thread has waited for the copy."""
    action = op.modifiers[1]
    if action in ("ca", "cg"):
        target, source = t.address(operands[0], "shared"), t.address(operands[1], "global")
        reads = t.on & (t.get(operands[-1], "u32") > 0)  # the others fill in zeros
        values = t.load("global", source, int(operands[2], 0), reads)
        t.store("shared", target, np.full_like(values, POISON), t.on)
        t.copies.append(Copy(target, values, t.on, t.committed))
    elif action == "wait_group":
        _await_copies(t, int(operands[0]))
    elif action in ("commit_group", "wait_all"):
        t.committed = t.committed + t.on
        if action == "wait_all":
            _await_copies(t, 0)
    else:
        raise NotImplementedError("bulk copies are not emulated")


@emulates("shfl")
def _shuffle(t: Threads, op: Instruction, out: str, x: str, by: str, clamp: str, _: str) -> None:
    mode, distance = op.modifiers[1], t.get(by, "s32") & 31
    if int(clamp, 0) != (0 if mode == "up" else 31):
        raise NotImplementedError("shuffles within parts of a warp are not emulated")
    lanes = {"bfly": t.lane ^ distance, "up": t.lane - distance, "down": t.lane + distance}
    source = lanes.get(mode, distance)
    exists = (source >= 0) & (source < 32)
    threads = np.arange(t.count) + np.where(exists, source - t.lane, 0)
    t.put_each(out.split("|"), (t.get(x, "u32")[threads], exists))


@emulates("redux")
def _reduce_warp(t: Threads, op: Instruction, out: str, x: str, _: str) -> None:
    lanes = t.get(x, op.type).reshape(-1, 32).T
    t.put(out, functools.reduce(FUNCTIONS[op.modifiers[1]], lanes).repeat(32))


@emulates("bar", "barrier")
def _barrier(t: Threads, op: Instruction, *operands: str) -> None:
    if "warp" not in op.modifiers:  # a warp is in lock step anyway
        t.pass_barrier()


@emulates("fence", "createpolicy", "prefetch")
def _hint(t: Threads, op: Instruction, *operands: str) -> None:
    """These change no value."""


@emulates("trap")
def _trap(t: Threads, op: Instruction, *operands: str) -> None:
    raise Fault("an assertion failed")
