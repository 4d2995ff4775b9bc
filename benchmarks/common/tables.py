"""Put a benchmark's tables into the manual."""

import argparse
from collections.abc import Iterable
from typing import Any

from .results import Results, Row


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, cells)) + " |\n" for cells in lines)


def publish(args: argparse.Namespace, name: str, text: str, runs: Iterable[Row], *, whole: bool = True) -> None:
    """Print a table with the origin of the last of its `runs`. A `whole` one from a CPU replaces the manual's."""
    last = list(runs)[-1]
    text = f"{text}\n*Measured at {last['commit']} with torch {last['torch']}.*\n"
    print(f"\n{name}\n{text}")
    if not Results.added:
        print("Nothing was run: these are stored rows. Pass `--results` an empty folder to run them again.")
    if not whole or args.device.type != "cpu":
        print("The manual keeps its table, which is of a whole run on a CPU.")
        return
    start = f"<!-- {name} -->\n"
    end = f"<!-- /{name} -->"
    for page in *args.docs.glob("*.md"), *args.results.glob("*.md"):
        before, found, rest = page.read_text(encoding="utf-8").partition(start)
        if found:
            after = rest.partition(end)[2]
            page.write_text(f"{before}{start}\n{text}\n{end}{after}", encoding="utf-8")
