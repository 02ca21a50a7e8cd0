"""Tables and plots from stored rows. Nothing here measures.

In a page, the text between `<!-- table NAME -->` and `<!-- end -->` is written by `write_docs`.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
RESULTS = Path(__file__).with_name("results")
_FAMILIES = {
    "models": ("model",),
    "attention": ("attention",),
    "ema": ("ema",),
    "patches": ("patches", "patchify", "gated", "encoder"),
}


def read(*paths: Path) -> list[Row]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def markdown(headers: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_number(seconds * scale)} {unit}"


def _median(row: Row, contender: str) -> float:
    return row["contenders"][contender]["quartiles_ms"][1] / 1e3


def speed_up(row: Row) -> float:
    return _median(row, row["best_peer"]) / _median(row, "tsfast")


def _verdict(text: str, met: bool) -> str:
    return text if met else f"**{text}: missed**"


def _target(target: Row) -> str:
    against, wanted, measured = target["against"], target["wanted"], target["measured"]
    if measured is None:
        return f"{against}: not run"
    if wanted < 1:  # a yardstick, which does less
        return _verdict(
            f"{1 / measured:.2f}x the time of {against} (≤ {1 / wanted:.2g})", measured >= wanted
        )
    return _verdict(f"{_number(measured)}x {against} (≥ {wanted:g})", measured >= wanted)


def speed(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        best = row["best_peer"]
        peer = (
            f"{best}, {_time(_median(row, best))}"
            if best
            else ", ".join(sorted(set(row["not_run"].values())))
        )
        peaks = [row["contenders"][name]["peak_mib"] for name in ("tsfast", best) if name]
        dtype = "" if row["device"] == "cpu" and row["dtype"] == "float32" else f", {row['dtype']}"
        memory = ["" if None in peaks else " / ".join(map(_number, peaks))]
        return [
            row["name"].removeprefix("model ") + dtype,
            _time(_median(row, "tsfast")),
            peer,
            "; ".join(map(_target, row["targets"])),
            *memory,
        ]

    table = markdown(
        ["Case", "tsfast", "Best peer", "Measured (target)", "Peak MiB, ours / peer's"],
        map(cells, rows),
    )
    absent = sorted({f"{name} ({why})" for row in rows for name, why in row["not_run"].items()})
    return table + (f"\nNot run on some rows: {'; '.join(absent)}.\n" if absent else "")


def elsewhere(rows: list[Row]) -> str:
    """The same cases under other conditions: a column for each file in `results/elsewhere`."""
    columns = {
        path.stem.replace("-", " "): {row["name"]: row for row in read(path)}
        for path in sorted((RESULTS / "elsewhere").glob("*.jsonl"))
    }

    def cell(row: Row | None) -> str:
        return "" if row is None else "; ".join(map(_target, row["targets"]))

    cells = (
        [name.removeprefix("model "), *(cell(own.get(name)) for own in columns.values())]
        for name in dict.fromkeys(row["name"] for row in rows)
        if any(name in own for own in columns.values())
    )
    return markdown(["Case", *columns], cells)


def interfaces(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        if "mib" in row:
            return [
                row["name"],
                f"{_number(row['mib'])} MiB",
                "",
                _verdict(f"≤ {row['most_mib']} MiB", row["mib"] <= row["most_mib"]),
            ]
        seconds, beside, target = row["seconds"], "", ""
        if "beside" in row:
            ratio = row["beside_seconds"] / seconds
            beside = f"{row['beside']}: {_time(row['beside_seconds'])}, {ratio:.2f}x"
            if "least_ratio" in row:
                target = _verdict(f"≥ {row['least_ratio']:.2g}x", ratio >= row["least_ratio"])
        elif "most_seconds" in row:
            target = _verdict(f"≤ {_time(row['most_seconds'])}", seconds <= row["most_seconds"])
        return [row["name"], _time(seconds), beside, target]

    return markdown(["Interface", "tsfast", "Beside", "Target"], map(cells, rows))


def lengths(rows: list[Row]) -> str:
    def cell(row: Row | None) -> str:
        return (
            "out of memory"
            if row is None or "mib" not in row
            else f"{_time(row['seconds'])}, {row['mib'] / 1024:.2f} GiB"
        )

    twins = {(row["model"], row["steps"]): row for row in rows if row["side"] == "twin"}
    ours = (row for row in rows if row["side"] == "tsfast")
    cells = (
        [
            row["model"],
            f"{row['steps']:,}",
            cell(row),
            cell(twins.get((row["model"], row["steps"]))),
        ]
        for row in ours
    )
    return markdown(["Model", "Steps", "tsfast", "Plain twin"], cells)


def ranks(rows: list[Row]) -> str:
    cells = (
        [row["ranks"], _number(row["mib"]), f"{row['mib'] / rows[0]['mib']:.2f}"] for row in rows
    )
    return markdown(["Ranks", "Peak MiB on the fullest rank", "Share of one process's"], cells)


def accuracy(rows: list[Row]) -> str:
    cells = (
        [row["name"], row["result"], _time(row["training_seconds"]), f"`{row['command']}`"]
        for row in rows
    )
    return markdown(["Run", "Result", "Training", "Command"], cells)


def machines(rows: list[Row]) -> str:
    found: dict[str, set[str]] = {}
    for row in rows:
        versions = ", ".join(
            f"{name} {version}" for name, version in row["versions"].items() if version
        )
        found.setdefault(f"{row['hardware']}; {versions}", set()).add(str(row["commit"]))
    return "".join(
        f"- {machine}; measured at {', '.join(sorted(commits))}\n"
        for machine, commits in found.items()
    )


def all_tables(rows: list[Row]) -> dict[str, str]:
    def of(*families: str, drawn: bool = False) -> list[Row]:
        return [
            row for row in rows if row["family"] in families and ("(drawn)" in row["name"]) == drawn
        ]

    parts: dict[str, tuple[Callable[[list[Row]], str], list[Row]]] = {
        "machines": (machines, rows),
        **{name: (speed, of(*families)) for name, families in _FAMILIES.items()},
        "drawn": (speed, of("attention", "ema", "patches", drawn=True)),
        "elsewhere": (elsewhere, [row for own in _FAMILIES.values() for row in of(*own)]),
        "interfaces": (interfaces, of("interface")),
        "lengths": (lengths, of("length")),
        "ranks": (ranks, of("ranks")),
        **{name: (accuracy, of(name)) for name in ("forecasting", "ablation", "downstream")},
    }
    return {name: write(own) for name, (write, own) in parts.items() if own}


def everything(path: Path) -> str:
    tables = all_tables(read(path)).items()
    return "\n".join(f"## {name}\n\n{table}" for name, table in tables if name != "elsewhere")


def fill(page: str, tables: dict[str, str]) -> str:
    return re.sub(
        r"(<!-- table (\w+) -->\n).*?(<!-- end -->)",
        lambda m: m[1] + tables[m[2]] + m[3],
        page,
        flags=re.S,
    )


def stored_rows() -> list[Row]:
    return read(*sorted(RESULTS.glob("*.jsonl")))


def write_docs(root: Path) -> None:
    from . import plots

    rows = stored_rows()
    for path in (root / "docs").glob("*.md"):
        path.write_text(fill(path.read_text(), all_tables(rows)))
    plots.speed(rows, root / "docs" / "speed.png")
    plots.lengths(rows, root / "docs" / "lengths.png")
