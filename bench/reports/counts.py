"""The GPU kernels' instruction counts."""

from ..rows import Row
from . import markdown

YARDSTICK = "FlashAttention-2"
_SHORT_TYPES = {"bfloat16": "bf16", "float32": "fp32"}
# A column of the attention table: its case's type, and what follows the shape in its name.
_VARIANTS = {
    "Relative bias": ("bfloat16", "relative"),
    "With dropout": ("bfloat16", "relative, dropout 0.1"),
    "With a relative enhancement": ("bfloat16", "tables"),
    "Dense enhancement alone": ("bfloat16", "enhanced"),
    "Relative bias, fp32": ("float32", "relative"),
}


def _sum(row: Row, *passes: str) -> str:
    return f"{sum(kernel['all'] for name in passes for kernel in row[name]):.0f}"


def tables(rows: list[Row]) -> dict[str, str]:
    found = {(row["name"], row["dtype"], row["device"]): row for row in rows}
    devices = sorted({row["device"] for row in rows}, reverse=True)

    def both_passes(name: str, dtype: str, device: str) -> str:
        row = found.get((name, dtype, device))
        return _sum(row, "forward", "backward") if row else ""

    def each_pass(name: str, dtype: str, device: str) -> str:
        row = found.get((name, dtype, device))
        return f"{_sum(row, 'forward')} / {_sum(row, 'backward')}" if row else ""

    cases = [case for case in dict.fromkeys(key[:2] for key in found) if "drawn" not in case[0]]
    shapes = [name.removeprefix(f"{YARDSTICK} ") for name, _ in cases if YARDSTICK in name]
    attention = [
        [shape, device, both_passes(f"{YARDSTICK} {shape}", "bfloat16", device)]
        + [both_passes(f"attention {shape}, {tail}", t, device) for t, tail in _VARIANTS.values()]
        for shape in shapes
        for device in devices
    ]
    others = [
        [name, _SHORT_TYPES[dtype], *(each_pass(name, dtype, device) for device in devices)]
        for name, dtype in sorted(cases)
        if not name.startswith(("attention", YARDSTICK))
    ]
    return {
        "counts-attention": markdown(["B, H, N, D", "For", YARDSTICK, *_VARIANTS], attention),
        "counts-others": markdown(["Case", "Type", *devices], others),
    }
