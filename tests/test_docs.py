"""The manual's code runs, its tables match the stored rows, and the examples work."""

import re
import runpy
from pathlib import Path

import pytest

from bench import tables

from .test_commands import invoke

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(compile(code, page.name, "exec"), names)
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_match_the_stored_rows(page):
    text = page.read_text()
    assert text == tables.fill(text), "run python -m bench tables"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stock_encoder", "itransformer", "patchtst"])
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_example(name, capsys):
    runpy.run_module(f"examples.{name}", run_name="__main__")
    assert capsys.readouterr().out.count("ms a step") == 3


@pytest.mark.slow
def test_check(capsys):
    assert not invoke("check")
    assert capsys.readouterr().out.count(" ok ") >= 8


@pytest.mark.slow
def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert not invoke("demo")
    table = capsys.readouterr().out
    assert all(word in table for word in ("emaformer", "freeformer", "tsformer", "ridge"))
    assert (tmp_path / "tsfast-demo" / "next-weeks.png").exists()
    assert "baseline beats" not in table
