"""Writes the docs' tables and plots from the stored rows.

In a page, the text between `<!-- table NAME -->` and `<!-- end -->` is replaced by the table of
that name, from whichever module of `bench.reports` makes it.
"""

import argparse
import functools
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from . import ROOT
from .reports import guide, speed
from .rows import RESULTS, Row, read

_MARKED = re.compile(r"(<!-- table ([\w-]+) -->\n).*?(<!-- end -->)", re.S)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _topics() -> Iterator[tuple[ModuleType, list[Row]]]:
    for path in sorted(RESULTS.glob("*.jsonl")):
        yield importlib.import_module(f"bench.reports.{path.stem}"), read(path)


@functools.cache
def _tables() -> dict[str, str]:
    found = {"guide": guide.table()}
    for report, rows in _topics():
        own = report.tables(rows)
        if taken := sorted(own.keys() & found.keys()):
            raise ValueError(f"{report.__name__} repeats the table names {taken}")
        found |= own
    return found


def fill(page: str) -> str:
    def filled(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        if name not in _tables():
            raise ValueError(f"no stored rows make the table {name!r}")
        return start + _tables()[name] + end

    return _MARKED.sub(filled, page)


def everything(path: Path) -> str:
    """All tables of one run of the speed benchmark."""
    return "\n".join(f"## {name}\n\n{table}" for name, table in speed.tables(read(path)).items())


def rewrite() -> None:
    for page in PAGES:
        page.write_text(fill(page.read_text()))
    for report, rows in _topics():
        if hasattr(report, "plots"):
            report.plots(rows, ROOT / "docs")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench tables", description=__doc__)
    parser.add_argument("rows", type=Path, nargs="?", help="only print these rows of `make bench`")
    if path := parser.parse_args(argv).rows:
        print(everything(path))
    else:
        rewrite()
