"""The tables of docs/scale.md on windows and segments."""

from ..rows import OURS, Row
from . import duration, markdown, ratio


def _attention(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        peers = dict(row["seconds"])
        ours = peers.pop(OURS)
        best = min(peers, key=peers.__getitem__)
        named = (peers.get(name) for name in ("SDPA with a dense mask", "FlexAttention"))
        others = ["" if seconds is None else ratio(seconds / ours) for seconds in named]
        return [row["name"], duration(ours), f"{ratio(peers[best] / ours)} ({best})", *others]

    headers = ["Case", "tsfast", "Over the fastest peer", "Dense mask", "FlexAttention"]
    return markdown(headers, map(cells, rows))


def _steps(rows: list[Row]) -> str:
    cells = (
        [f"{row['steps']:,}", duration(row["seconds"]), f"{row['mib'] / 1024:.1f} GiB"]
        for row in rows
    )
    return markdown(["Steps", "A training step", "Peak memory"], cells)


def tables(rows: list[Row]) -> dict[str, str]:
    return {
        "windows": _attention([row for row in rows if row["family"] == "attention"]),
        "windowed-steps": _steps([row for row in rows if row["family"] == "step"]),
    }
