"""Does the bottleneck pay? Sixteen tasks, three seeds, and baselines that are tuned on the same validation data."""

import argparse
import warnings
from collections.abc import Callable
from statistics import mean, stdev

import torch
from tqdm import tqdm

from . import common
from .common import Results, Row
from .methods import GRIDS, fit
from .tasks import DEVELOPMENT, TASKS

SEEDS = 0, 1, 2
SCORES = {"accuracy": "accuracy", "nll": "NLL", "ece": "ECE"}
BEST_FIXED = "mireg, best fixed β"
END_TO_END = "resnet", "vit", "minilm", "mobilenet", "e5"
NOT_MLPS = *END_TO_END, "convnet", "frozen", "frozen_text"
# A name in the tables: the method, the epoch or the way of predicting, and whether a temperature is fitted.
BASELINES = {
    "plain": ("plain", "last", "raw"),
    "early stopping": ("plain", "early", "raw"),
    "temperature scaling": ("plain", "last", "scaled"),
    **{name: (name, "last", "raw") for name in ("dropout", "label smoothing", "weight decay", "hand-written VIB")},
}
VARIANTS = {
    **BASELINES,
    "early stopping + temperature": ("plain", "early", "scaled"),
    BEST_FIXED: ("fixed β", "last", "raw"),
    "mireg": ("AutoBeta", "last", "raw"),
    "mireg, `predict`": ("AutoBeta", "predict", "raw"),
    "mireg + early stopping": ("AutoBeta", "early", "raw"),
    "mireg + temperature": ("AutoBeta", "last", "scaled"),
    "mireg + both": ("AutoBeta", "early", "scaled"),
    "mireg before every linear layer": ("AutoBeta, every layer", "last", "raw"),
}


def methods_for(task: str) -> list[str]:
    """A bottleneck before every layer is tried on the MLPs alone."""
    return [method for method in GRIDS if task not in NOT_MLPS or not method.endswith("every layer")]


def run_all(args: argparse.Namespace, results: Results) -> None:
    def run(task: str, method: str, value: float, seed: int) -> Row:
        torch.manual_seed(seed)
        return fit(TASKS[task](args.data, seed), method, value, args.bf16)

    jobs = [(task, method) for task in args.tasks for method in methods_for(task)]
    for task, method in tqdm(jobs, unit="method"):
        values = GRIDS[method]
        for seed in SEEDS:
            rows = [results.get(run, task=task, method=method, value=value, seed=seed) for value in values]
            if task in END_TO_END:  # These are slow, so they are tuned on the first seed alone.
                values = (min(rows, key=lambda row: row["last"]["raw"]["validation"])["value"],)


def tuned(results: Results, task: str, variant: str) -> list[Row]:
    """Each seed's scores for the value with the best mean validation NLL."""
    method, epoch, scaling = VARIANTS[variant]
    grid = [[row[epoch][scaling] for row in results.select(task=task, method=method, value=v)] for v in GRIDS[method]]
    return min((rows for rows in grid if len(rows) == len(SEEDS)), key=lambda rows: mean(r["validation"] for r in rows))


class Outcome:
    """How one run of `AutoBeta` did on a task, as means over the seeds."""

    def __init__(self, results: Results, task: str) -> None:
        self.task, self.held_out = task, TASKS[task] not in DEVELOPMENT
        self.scores = {name: tuned(results, task, name) for name in VARIANTS if VARIANTS[name][0] in methods_for(task)}
        self.best_baseline = min(BASELINES, key=lambda name: self.mean(name, "nll"))

    def mean(self, variant: str, score: str) -> float:
        return mean(row[score] for row in self.scores[variant])

    def points(self, rival: str = "plain") -> float:
        return 100 * (self.mean("mireg", "accuracy") - self.mean(rival, "accuracy"))

    def ratio(self, rival: str = "plain", score: str = "nll") -> float:
        return self.mean("mireg", score) / self.mean(rival, score)

    def summary(self) -> Row:
        return {
            "task": self.task + "*" * self.held_out,
            "accuracy (points)": f"{self.points():+.1f}",
            "NLL": f"{self.ratio() - 1:+.1%}",
            "ECE ratio": f"{self.ratio(score='ece'):.2f}",
            "NLL against the best fixed β": f"{self.ratio(BEST_FIXED) - 1:+.1%}",
            "NLL against the best baseline": f"{self.ratio(self.best_baseline) - 1:+.1%} ({self.best_baseline})",
        }

    def details(self) -> str:
        cells = [
            [name, *(f"{self.mean(name, key):.3f} ± {stdev(row[key] for row in rows):.3f}" for key in SCORES)]
            for name, rows in self.scores.items()
        ]
        return f"### {self.task}\n\n{TASKS[self.task].__doc__}\n\n{common.table(['', *SCORES.values()], cells)}"


def totals(group: list[Outcome]) -> dict[str, str]:
    noisy = [each for each in group if each.task.startswith("noisy")]
    overfit = [each for each in group if not each.task.startswith(("noisy", "plenty"))]

    def share(holds: Callable[[Outcome], bool]) -> str:
        return f"{sum(map(holds, group))} of {len(group)}"

    def average(tasks: list[Outcome], value: Callable[[Outcome], float], style: str) -> str:
        return format(mean(map(value, tasks)), style) if tasks else ""

    return {
        "Accuracy at most 0.5 points below plain": share(lambda each: each.points() >= -0.5),
        "NLL at most 1% above plain": share(lambda each: each.ratio() <= 1.01),
        "NLL at most 3% above the best fixed β": share(lambda each: each.ratio(BEST_FIXED) <= 1.03),
        "NLL at or below the best tuned baseline": share(lambda each: each.ratio(each.best_baseline) <= 1),
        "Overfitting clean labels: mean change of NLL": average(overfit, lambda each: each.ratio() - 1, "+.0%"),
        "Overfitting clean labels: mean ECE ratio": average(overfit, lambda each: each.ratio(score="ece"), ".2f"),
        "Label noise: points over plain": average(noisy, Outcome.points, "+.1f"),
        "Label noise: points over tuned dropout": average(noisy, lambda each: each.points("dropout"), "+.1f"),
    }


def report(args: argparse.Namespace, results: Results) -> None:
    outcomes = [Outcome(results, task) for task in args.tasks]
    summaries = [each.summary() for each in outcomes]
    common.publish(args, "quality", common.table(list(summaries[0]), [list(row.values()) for row in summaries]))
    common.publish(args, "quality_details", "\n".join(each.details() for each in outcomes))
    columns = [totals([each for each in outcomes if each.held_out == held_out]) for held_out in (False, True)]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    common.publish(args, "quality_totals", common.table(["", "development tasks", "held-out tasks"], rows))
    detection = []
    for task in args.tasks:
        plain, ours = (results.select(task=task, method=method) for method in ("plain", "AutoBeta"))
        if ours[0]["ood"]:
            signals = [(plain, "max softmax"), (ours, "max softmax"), (ours, "entropy"), (ours, "rate")]
            detection.append([task, *(f"{mean(row['ood'][key] for row in runs):.2f}" for runs, key in signals)])
    header = ["task", "plain: max softmax", "mireg: max softmax", "mireg: entropy", "mireg: rate"]
    common.publish(args, "detection", common.table(header, detection))


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = common.parse(flags)
    warnings.filterwarnings("ignore", "The bottleneck has collapsed")  # Some of the swept values do that.
    run_all(arguments, Results(arguments.results, "quality"))
    report(arguments, Results(arguments.results, "quality"))
