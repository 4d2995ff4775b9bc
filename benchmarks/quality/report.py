"""The tables of the quality benchmark, from its stored runs."""

import argparse
import math
from collections.abc import Callable
from statistics import mean, stdev
from typing import NamedTuple

from .. import common
from ..common import Results, Row
from .methods import LADDERS, RIVALS, UNTUNED
from .search import methods_for, tuned_runs
from .tasks import DEVELOPMENT, TASKS

# The one rule: deep from scratch, and at the head in fine-tuning.
FINE_TUNED = "narrow", "resnet", "recipe", "minilm"
# Plain training overfits if its last epoch's NLL is this much above its best epoch's with a temperature.
OVERFITTING = 1.05
HARMLESS_POINTS = 0.5


class Difference(NamedTuple):
    """A mean over paired seeds, and its standard error."""

    mean: float
    error: float

    @staticmethod
    def of(values: list[float]) -> "Difference":
        return Difference(mean(values), stdev(values) / math.sqrt(len(values)))

    def is_harmless(self) -> bool:
        return self.mean >= -max(HARMLESS_POINTS, self.error)

    def __str__(self) -> str:
        return f"{self.mean:+.1f} ± {self.error:.1f}"


class Outcome:
    """One task's runs by method, with each tuned method at its best value."""

    def __init__(self, results: Results, task: str) -> None:
        def stored(**settings: object) -> Row:
            return results.select(**settings)[0]

        self.task = task
        self.held_out = TASKS[task] not in DEVELOPMENT
        self.name = f"{task}†" if self.held_out else task
        self.runs = {method: tuned_runs(stored, task, method) for method in methods_for(task)}
        self.ours = "AutoBeta" if task in FINE_TUNED else "AutoBeta, deep"
        rivals = [method for method in ("plain", *RIVALS) if method in self.runs]
        self.best_rival = min(rivals, key=lambda method: mean(run["validation"] for run in self.runs[method]))
        self.noisy = task.startswith("noisy")
        self.overfits = self.noisy or self.mean("plain", "last", "nll") > OVERFITTING * self.mean(
            "plain", "stopped", "nll"
        )

    def mean(self, method: str, stage: str, score: str) -> float:
        return mean(run[stage][score] for run in self.runs[method])

    def points(self, method: str, rival: str, stage: str = "stopped", score: str = "accuracy") -> Difference:
        pairs = zip(self.runs[method], self.runs[rival], strict=True)
        return Difference.of([100 * (ours[stage][score] - theirs[stage][score]) for ours, theirs in pairs])

    def percent(self, method: str, rival: str, stage: str = "stopped", rival_stage: str | None = None) -> Difference:
        """The change of the NLL."""
        pairs = zip(self.runs[method], self.runs[rival], strict=True)
        return Difference.of(
            [100 * (ours[stage]["nll"] / theirs[rival_stage or stage]["nll"] - 1) for ours, theirs in pairs]
        )


def _by_task(outcomes: list[Outcome]) -> str:
    header = ["task", "accuracy over plain", "NLL over plain (%)", "best rival", "accuracy over it", "NLL over it (%)"]
    rows = [
        [
            each.name,
            each.points(each.ours, "plain"),
            each.percent(each.ours, "plain"),
            each.best_rival,
            each.points(each.ours, each.best_rival),
            each.percent(each.ours, each.best_rival),
        ]
        for each in outcomes
    ]
    return common.table(header, rows)


def _harm(outcomes: list[Outcome]) -> str:
    def cell(each: Outcome, method: str) -> str:
        differences = [each.points(method, "plain", "last", score) for score in ("accuracy", "balanced")]
        return "<br>".join(str(one) if one.is_harmless() else f"**{one}**" for one in differences)

    return common.table(
        ["task", *UNTUNED], [[each.name, *(cell(each, method) for method in UNTUNED)] for each in outcomes]
    )


def _summary_of(group: list[Outcome]) -> dict[str, str]:
    def count(holds: Callable[[Outcome], bool], tasks: list[Outcome] = group) -> str:
        return f"{sum(map(holds, tasks))} of {len(tasks)}"

    def average(value: Callable[[Outcome], Difference], unit: str, tasks: list[Outcome] = group) -> str:
        differences = list(map(value, tasks))
        error = math.hypot(*(each.error for each in differences)) / len(tasks)
        return f"{Difference(mean(each.mean for each in differences), error)}{unit}"

    overfitting = [each for each in group if each.overfits]
    clean = [each for each in group if not each.noisy]
    noisy = [each for each in group if each.noisy]
    return {
        "Tasks that overfit": str(len(overfitting)),
        "On those: accuracy over plain": average(lambda each: each.points(each.ours, "plain"), " points", overfitting),
        "On those: NLL over plain": average(lambda each: each.percent(each.ours, "plain"), "%", overfitting),
        "On those: NLL over plain, both raw": average(
            lambda each: each.percent(each.ours, "plain", "last"), "%", overfitting
        ),
        "Accuracy over the best rival": average(lambda each: each.points(each.ours, each.best_rival), " points"),
        "NLL over the best rival": average(lambda each: each.percent(each.ours, each.best_rival), "%"),
        "NLL at or below the best rival's": count(lambda each: each.percent(each.ours, each.best_rival).mean <= 0),
        "NLL at most 3% above the best rival's": count(lambda each: each.percent(each.ours, each.best_rival).mean <= 3),
        "NLL over the same sites at the default β": average(
            lambda each: each.percent(each.ours, each.ours.replace("AutoBeta", "default β")), "%"
        ),
        "NLL over a tuned fixed β at the head": average(lambda each: each.percent(each.ours, "fixed β"), "%"),
        "Clean labels: raw NLL within 2% of a temperature's": count(
            lambda each: each.percent(each.ours, each.ours, "last", "last, scaled").mean <= 2, clean
        ),
        "Noisy labels: accuracy over plain, both raw": average(
            lambda each: each.points(each.ours, "plain", "last"), " points", noisy
        ),
        "Noisy labels: accuracy over dropout, both raw": average(
            lambda each: each.points(each.ours, "dropout", "last"), " points", noisy
        ),
    }


def _summary(outcomes: list[Outcome]) -> str:
    halves = [[each for each in outcomes if each.held_out == held_out] for held_out in (False, True)]
    columns = [_summary_of(group) for group in (*halves, outcomes)]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return common.table(["", "development", "held out", "all"], rows)


def _details(outcome: Outcome) -> str:
    rows = []
    for method, runs in outcome.runs.items():
        name = f"{method} {runs[0]['value']:g}" if method in LADDERS else method
        scores = [(stage, score) for stage in ("stopped", "last") for score in ("accuracy", "balanced", "nll")]
        rows.append([name, *(f"{outcome.mean(method, stage, score):.3f}" for stage, score in scores)])
    header = ["method", "accuracy", "balanced", "NLL", "raw accuracy", "raw balanced", "raw NLL"]
    return f"### {outcome.name}\n\n{TASKS[outcome.task].__doc__}\n\n{common.table(header, rows)}"


def _brackets(outcomes: list[Outcome]) -> str:
    rows = []
    for each in outcomes:
        runs = each.runs["AutoBeta"]
        code, prediction = ([mean(run[name][end] for run in runs) for end in (0, 1)] for name in ("code", "prediction"))
        rate, label = (mean(run[name] for run in runs) for name in ("rate", "label"))
        brackets = (f"{lower:.1f} to {upper:,.1f}" for lower, upper in (code, prediction))
        rows.append([each.task, f"{rate:,.0f}", *brackets, f"{1 - prediction[0] / prediction[1]:.0%}", f"{label:.2f}"])
    return common.table(["task", "charged", "in the code", "in the prediction", "its width", "about the label"], rows)


def _detection(outcomes: list[Outcome]) -> str:
    signals = ("plain", "entropy"), ("AutoBeta", "entropy"), ("AutoBeta", "rate")
    rows = []
    for each in outcomes:
        if "detection" in each.runs["plain"][0]:
            scores = [[run["detection"][signal] for run in each.runs[method]] for method, signal in signals]
            rows.append([each.task, *("{:.2f} ± {:.2f}".format(*Difference.of(values)) for values in scores)])
    return common.table(["task", "plain: entropy", "mireg: entropy", "mireg: rate"], rows)


def report(args: argparse.Namespace, results: Results) -> None:
    try:
        outcomes = [Outcome(results, task) for task in TASKS]
    except IndexError:
        print(f"The runs are in {results.file}. The tables are written once every task and method has run.")
        return
    runs = [run for each in outcomes for group in each.runs.values() for run in group]
    steered = [run for each in outcomes for run in each.runs["AutoBeta"]]
    common.publish(args, "quality_summary", _summary(outcomes), runs)
    common.publish(args, "quality", _by_task(outcomes), runs)
    common.publish(args, "harm", _harm(outcomes), runs)
    common.publish(args, "quality_details", "\n".join(map(_details, outcomes)), runs)
    common.publish(args, "brackets", _brackets(outcomes), steered)
    common.publish(args, "detection", _detection(outcomes), runs)
