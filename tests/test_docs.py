"""The Python examples of each page run, in order, in one namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [pytest.param(ROOT / "README.md", marks=pytest.mark.network), *filter(examples, sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert "mireg" in namespace


def test_every_benchmark_table_is_filled_in():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    tables = dict(re.findall(r"<!-- (\w+) -->(.*?)<!-- /\1 -->", pages, re.DOTALL))
    assert tables and [name for name, text in tables.items() if "|" not in text] == []
