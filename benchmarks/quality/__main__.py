"""Does the bottleneck pay on right labels? The rivals are tuned on the same validation data."""

import argparse

from .. import common
from ..common import Results, Row
from .methods import LADDERS
from .report import accuracy_and_nll, across_tasks, at, percent, points
from .search import Search, searches
from .tasks import FINE_TUNED, RIGHT_LABELS

RIVALS = ["plain", *(name for name in LADDERS if name not in ("GCE", "ELR"))]
UNTUNED_DECAY = 3.0
COMPARED = "the three lines", "`AutoBeta`", "a weight decay of 3, untuned", "the best tuned rival"


def runs_of(search: Search) -> dict[str, list[Row]]:
    """`AutoBeta` follows the manual's rule: deep from scratch, and at the head in fine-tuning."""
    steered = "AutoBeta" if search.task in FINE_TUNED else "AutoBeta, deep"
    methods = ("three lines",), (steered,), ("weight decay", UNTUNED_DECAY), (search.best(RIVALS),)
    runs = {name: search.runs(*method) for name, method in zip(COMPARED, methods, strict=True)}
    return {**runs, **{name: search.runs(name) for name in ("plain", "AutoBeta, deep", "NoisyLabelLoss")}}


def summary(halves: dict[str, list[dict[str, list[Row]]]]) -> str:
    rows = []
    for name in COMPARED:
        pairs = {
            half: [(at("stopped", runs[name]), at("stopped", runs["plain"])) for runs in tasks]
            for half, tasks in halves.items()
        }
        accuracy = across_tasks(points(*pair) for pair in pairs["all"])
        rows.append([name, accuracy, *(across_tasks(percent(*pair) for pair in each) for each in pairs.values())])
    return common.table(["against plain training", "accuracy (points)", *(f"NLL (%), {half}" for half in halves)], rows)


def by_task(tasks: dict[Search, dict[str, list[Row]]]) -> str:
    rows = []
    for search, runs in tasks.items():
        cells = [accuracy_and_nll(at("stopped", runs[name])) for name in ("plain", *COMPARED)]
        noisy = at("last", runs["NoisyLabelLoss"]), at("last", runs["AutoBeta, deep"])
        rows.append(
            [search.title, *cells[:-1], f"{cells[-1]}, {search.best(RIVALS)}", f"{points(*noisy)} / {percent(*noisy)}%"]
        )
    return common.table(["task", "plain", *COMPARED, "`NoisyLabelLoss` over cross-entropy"], rows)


def main(args: argparse.Namespace) -> None:
    results = Results(args.results, "quality")
    tasks = {search: runs_of(search) for search in searches(args, results, RIGHT_LABELS)}
    whole = len(tasks) == sum(map(len, RIGHT_LABELS.values()))
    common.publish(args, "quality", by_task(tasks), results.select(), whole=whole)
    if whole:
        halves = {half: [each for search, each in tasks.items() if search.half == half] for half in RIGHT_LABELS}
        common.publish(args, "quality_summary", summary({"all": list(tasks.values()), **halves}), results.select())


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--tasks", nargs="*", help="the default is all")
    main(common.parse(flags))
