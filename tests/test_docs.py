"""The Python examples of each page run, in order, in one namespace."""

import re
import shutil
import subprocess
import sys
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


def pages_in(docs, results):
    return [*docs.glob("*.md"), *results.glob("*.md")]


def tables_in(*folders):
    pages = "".join(page.read_text(encoding="utf-8") for page in pages_in(*folders))
    return dict(re.findall(r"<!-- (\w+) -->(.*?)<!-- /\1 -->", pages, re.DOTALL))


@pytest.mark.parametrize(
    "command",
    [
        "quality",
        "quality.wrong_labels",
        "quality.brackets",
        "quality.safety",
        "quality.budgets",
        "quality.quickstart",
        "estimators",
        "estimators.coverage",
        "papers.variational",
        "papers.unseen",
        "papers.appendix",
        "papers.jensen_shannon",
        "speed --only",
    ],
)
def test_the_tables_are_what_the_stored_runs_give(command, tmp_path):
    """Every run is stored, so a benchmark has only its tables to write. Here it writes them into emptied pages."""
    stored = ROOT / "docs", ROOT / "benchmarks" / "results"
    docs, results = (shutil.copytree(folder, tmp_path / folder.name) for folder in stored)
    for page in pages_in(docs, results):
        text = page.read_text(encoding="utf-8")
        page.write_text(
            re.sub(r"(<!-- (\w+) -->\n).*?(<!-- /\2 -->)", r"\1\3", text, flags=re.DOTALL), encoding="utf-8"
        )
    folders = "--data", tmp_path, "--docs", docs, "--results", results
    subprocess.run(
        [sys.executable, "-m", *f"benchmarks.{command}".split(), *folders], cwd=ROOT, check=True, timeout=120
    )
    written = {name: text for name, text in tables_in(docs, results).items() if text.strip()}
    assert written and written == {name: tables_in(*stored)[name] for name in written}
