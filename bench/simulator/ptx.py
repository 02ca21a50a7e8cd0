"""Reads PTX into basic blocks."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_JUMPS = ("bra", "ret", "exit")
_SPACES = ("param", "shared", "local", "const")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)")
_OPERAND = re.compile(r"\s*(\{.*?\}|\[.*?\]|[^,]+)")


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[Any]  # names; a vector is a list of them
    line: int  # in the PTX
    source: str  # the Python file and line

    @property
    def type(self) -> str:
        return self.modifiers[-1]

    @property
    def space(self) -> str:
        named = (modifier.partition(":")[0] for modifier in self.modifiers)
        return next((name for name in named if name in _SPACES), "global")


class Block(NamedTuple):
    """Threads go on to the next block, but for those that take the `jump`."""

    code: list[Instruction]
    jump: Instruction | None
    target: int | None  # None leaves the kernel


def _instruction(text: str, line: int, source: str) -> Instruction:
    ((guard, opcode, rest),) = _STATEMENT.findall(text)[:1]
    name, *modifiers = opcode.split(".")
    operands = [
        found[1:-1].replace(",", " ").split() if found.startswith("{") else found.strip()
        for found in _OPERAND.findall(rest)
    ]
    return Instruction(guard or None, name, modifiers, operands, line, source)


def _statements(ptx: str) -> Iterator[Instruction | str]:
    """The instructions and labels of the entry function."""
    start = ptx.index("\n{", ptx.index(".entry"))
    lines = ptx[start:].partition("$L__func_end")[0].split("\n")
    source = unfinished = ""
    for number, line in enumerate(lines, ptx.count("\n", 0, start) + 1):
        code, _, comment = (part.strip() for part in line.partition("//"))
        if code.startswith(".loc"):
            source = comment.split()[0]
        elif code.endswith(":"):
            if not code.startswith("$L__tmp"):  # these only serve the debugger
                yield code[:-1]
        else:
            *finished, unfinished = f"{unfinished} {code}".split(";")
            for text in (text.lstrip("{} \t") for text in finished):
                if text and not text.startswith("."):
                    yield _instruction(text, number, source)


@functools.cache
def parse(ptx: str) -> list[Block]:
    runs: list[list[Instruction]] = [[]]
    labels: dict[str, int] = {}
    for statement in _statements(ptx):
        if isinstance(statement, str):
            labels[statement] = len(runs)
            runs.append([])
        else:
            runs[-1].append(statement)
            if statement.name in _JUMPS:
                runs.append([])
    blocks = []
    for code in runs:
        jump = code.pop() if code and code[-1].name in _JUMPS else None
        # Where an assertion has failed, the arguments of the call need not be prepared.
        failures = [one for one in code if one.name == "call" and "__assertfail" in one.operands]
        target = labels[jump.operands[0]] if jump and jump.operands else None
        blocks.append(
            Block([*(one._replace(name="trap") for one in failures), *code], jump, target)
        )
    return blocks


def edges(blocks: list[Block]) -> list[tuple[int, int]]:
    """Of the control-flow graph."""
    jumps = [(n, block.target) for n, block in enumerate(blocks) if block.target is not None]
    falls = [(n, n + 1) for n, block in enumerate(blocks) if not block.jump or block.jump.guard]
    return jumps + falls


def has_float_atomics(ptx: str) -> bool:
    """A compare-and-swap counts: it is how a type without an atomic of its own is added."""
    atomics = (one for block in parse(ptx) for one in block.code if one.name in ("atom", "red"))
    return any("f" in one.type or "cas" in one.modifiers for one in atomics)
