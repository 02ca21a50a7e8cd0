"""Stored measurements: JSON, one row a line, one file a topic."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
RESULTS = Path(__file__).with_name("results")
OURS, KERNELS_OFF = "tsfast", "kernels off"  # contenders that the reports tell apart
_IDENTITY = ("name", "dtype", "device", "allocator")


def results(topic: str) -> Path:
    """The file whose rows `bench.reports.<topic>` turns into the docs' tables."""
    return RESULTS / f"{topic}.jsonl"


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def store(path: Path, row: Row) -> None:
    """The row takes the place of an earlier one for the same case under the same conditions."""
    merged = {tuple(map(one.get, _IDENTITY)): one for one in (*read(path), row)}
    write(path, merged.values())
