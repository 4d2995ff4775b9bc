"""Does the bottleneck pay? Sixteen tasks, three seeds, and baselines that are tuned on the same validation data."""

import argparse
import warnings
from statistics import mean, stdev

import torch
from tqdm import tqdm

from . import common
from .common import Results, Row
from .methods import GRIDS, fit
from .tasks import DEVELOPMENT, TASKS

SEEDS = 0, 1, 2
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
    "mireg, best fixed β": ("fixed β", "last", "raw"),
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


def report(args: argparse.Namespace, results: Results) -> None:
    summary, details, detection = [], "", []
    for task in args.tasks:
        scores = {
            variant: tuned(results, task, variant) for variant in VARIANTS if VARIANTS[variant][0] in methods_for(task)
        }
        acc, nll, ece = (
            {name: mean(r[key] for r in rows) for name, rows in scores.items()} for key in ("accuracy", "nll", "ece")
        )
        rival = min(BASELINES, key=nll.__getitem__)
        summary.append(
            [
                task + "*" * (TASKS[task] not in DEVELOPMENT),
                f"{100 * (acc['mireg'] - acc['plain']):+.1f}",
                f"{nll['mireg'] / nll['plain'] - 1:+.1%}",
                f"{ece['mireg'] / ece['plain']:.2f}",
                f"{nll['mireg'] / nll['mireg, best fixed β'] - 1:+.1%}",
                f"{nll['mireg'] / nll[rival] - 1:+.1%} ({rival})",
            ]
        )
        cells = [
            [
                name,
                *(
                    f"{mean(r[k] for r in rows):.3f} ± {stdev(r[k] for r in rows):.3f}"
                    for k in ("accuracy", "nll", "ece")
                ),
            ]
            for name, rows in scores.items()
        ]
        details += f"### {task}\n\n{TASKS[task].__doc__}\n\n{common.table(['', 'accuracy', 'NLL', 'ECE'], cells)}\n"
        plain, ours = (results.select(task=task, method=method) for method in ("plain", "AutoBeta"))
        if ours[0]["ood"]:
            columns = [(plain, "max softmax"), (ours, "max softmax"), (ours, "entropy"), (ours, "rate")]
            detection.append([task, *(f"{mean(row['ood'][key] for row in rows):.2f}" for rows, key in columns)])
    header = [
        "task",
        "accuracy (points)",
        "NLL",
        "ECE ratio",
        "NLL against the best fixed β",
        "NLL against the best baseline",
    ]
    common.publish(args, "quality", common.table(header, summary))
    common.publish(args, "quality_details", details)
    header = ["task", "plain: max softmax", "mireg: max softmax", "mireg: entropy", "mireg: rate"]
    common.publish(args, "detection", common.table(header, detection))


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = common.parse(flags)
    warnings.filterwarnings("ignore", "The bottleneck has collapsed")  # Some of the swept values do that.
    run_all(arguments, Results(arguments.results, "quality"))
    report(arguments, Results(arguments.results, "quality"))
