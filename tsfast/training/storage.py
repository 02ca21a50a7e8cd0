"""Files that are written whole or not at all, and never hold a pickle."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor


def write_atomically(path: Path, write: Callable[[Path], Any]) -> None:
    partial = path.with_name(f".partial-{path.name}")
    try:
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def to_json(value: Any) -> str:
    """NaN and infinity, which JSON lacks, become null."""
    plain = json.loads(
        json.dumps(value, default=lambda x: x.tolist()), parse_constant=lambda _: None
    )
    return json.dumps(plain, indent=1, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, lambda partial: partial.write_text(to_json(value), "utf-8"))


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: Any = None) -> None:
    stored = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    data = safetensors.torch.save(stored, {"notes": json.dumps(notes)})
    write_atomically(path, lambda partial: partial.write_bytes(data))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("notes", "null"))
            return {name: file.get_tensor(name).clone() for name in file.keys()}, notes  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
