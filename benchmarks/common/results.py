"""Stored runs. Each row says which commit and which torch made it."""

import json
import subprocess
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch

from .flags import ROOT

Row = dict[str, Any]

DIGITS = 5


@cache
def provenance() -> Row:
    """The commit, with a plus if the code differs from it, and the version of torch."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    changed = git("status", "--porcelain", "--", "*.py")
    commit = git("rev-parse", "--short=7", "HEAD")
    return {"commit": f"{commit}+" if changed else commit, "torch": torch.__version__.partition("+")[0]}


@lru_cache(1)
def _parsed(text: str) -> list[Row]:
    return list(map(json.loads, text.splitlines()))


class Results:
    """One line of JSON for each finished run, so that an interrupted benchmark goes on where it stopped."""

    added = 0  # By this process.

    def __init__(self, folder: Path, name: str) -> None:
        self.file = folder / f"{name}.jsonl"

    def select(self, **settings: Any) -> list[Row]:
        text = self.file.read_text(encoding="utf-8") if self.file.exists() else ""
        return [row for row in _parsed(text) if settings.items() <= row.items()]

    def get(self, run: Callable[..., Row], **settings: Any) -> Row:
        """The result of `run(**settings)`, from the file if it is there."""
        if not self.select(**settings):
            self.add(settings, run(**settings))
        return self.select(**settings)[0]

    def add(self, settings: Row, result: Row) -> None:
        Results.added += 1
        rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.{DIGITS}g}"))
        with self.file.open("a", encoding="utf-8") as lines:
            lines.write(json.dumps({**settings, **rounded, **provenance()}, ensure_ascii=False) + "\n")

    def forget(self, **settings: Any) -> None:
        """Drop the rows with these settings, and keep all others."""
        kept = [row for row in self.select() if not settings.items() <= row.items()]
        self.file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in kept), encoding="utf-8")
