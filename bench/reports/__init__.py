"""Tables and plots from stored rows. Nothing here measures.

The module TOPIC gets the rows of `bench/results/TOPIC.jsonl`. Its `tables(rows)` returns Markdown
by table name, and its `plots(rows, folder)`, if it has one, draws into the docs' folder.
"""

from collections.abc import Iterable

from ..rows import Row


def markdown(headers: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(value: float) -> str:
    return f"{value:.2f}x" if value < 2 else f"{value:.1f}x" if value < 10 else f"{value:,.0f}x"


def span(ratios: list[float]) -> str:
    ends = [ratio(min(ratios)), ratio(max(ratios))] if ratios else []
    return " to ".join(dict.fromkeys(ends))


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{number(seconds * scale)} {unit}"


def machines(rows: list[Row]) -> str:
    """A list of the hardware, versions and commits that the rows come from."""
    found: dict[str, set[str]] = {}
    for row in rows:
        versions = ", ".join(f"{name} {own}" for name, own in row["versions"].items() if own)
        allocator = f"; {row['allocator']} allocator" if "allocator" in row else ""
        found.setdefault(f"{row['hardware']}{allocator}; {versions}", set()).add(str(row["commit"]))
    return "".join(
        f"- {machine}; measured at {', '.join(sorted(commits))}\n"
        for machine, commits in found.items()
    )
