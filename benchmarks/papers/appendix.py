"""Figures 5 and 6 of the variational-classifiers paper: convolutional encoders, and Covertype with SMOTE.

The runs are shortened to suit a CPU. `--full` selects the paper's settings.
"""

import argparse
from itertools import product
from statistics import mean

import torch
from matplotlib import pyplot
from tqdm import tqdm

import mireg

from .. import common
from ..common import Results, Row, data
from ..common.data import Split
from .encoders import Recipe, convolutional, fit, outcome, tabular
from .variational import by_beta, correlations, draw_sweep

BETAS = {"mnist": (1e-4, 1e-3, 1e-2, 0.1), "cifar10": (1e-4, 1e-3, 1e-2, 0.1), "covertype": (1e-3, 1e-2, 0.1, 0.3, 0.9)}
# Training examples, epochs and seeds.
FULL = {"mnist": (59000, 50, 3), "cifar10": (49000, 50, 3), "covertype": (None, 200, 4)}
SHORT = {"mnist": (4000, 20, 1), "cifar10": (3000, 12, 1), "covertype": (20000, 40, 2)}


def covertype(args: argparse.Namespace, beta: float, examples: int | None, epochs: int, seed: int) -> Row:
    """Train on rows that SMOTE has balanced. The gap compares real training rows with test rows, which are alike."""
    from imblearn.over_sampling import SMOTE

    rows = data.covertype(args.data)
    held_out = len(rows) // 5
    train, validation, test = data.standardize(
        *rows.draw(seed, examples or len(rows) - held_out - 1000, 1000, held_out)
    )
    balanced = Split(*map(torch.tensor, SMOTE(random_state=seed).fit_resample(train.x.numpy(), train.y.numpy())))
    (balanced,) = balanced.draw(seed, len(balanced))
    model = tabular().to(args.device)
    best = fit(model, beta, balanced, validation, Recipe(epochs=epochs, batch_size=1024), bf16=False)
    balanced_risk = mireg.bounds.risk(model, balanced[:20000].batches(), samples=4)
    return {**outcome(model, best, train, test), "balanced_risk": balanced_risk}


def run_one(args: argparse.Namespace, dataset: str, beta: float, examples: int | None, epochs: int, seed: int) -> Row:
    torch.manual_seed(seed)
    if dataset == "covertype":
        return covertype(args, beta, examples, epochs, seed)
    pool, test = data.images(dataset, args.data)
    splits = *pool.draw(seed, examples or 0, 1000), test if args.full else test[:2000]
    train, validation, test = (split.map(lambda x: x / 255 - 0.5 * (dataset == "cifar10")) for split in splits)
    model = convolutional(dataset).to(args.device)
    recipe = (
        Recipe(epochs=epochs, batch_size=32) if dataset == "mnist" else Recipe(lr=5e-4, epochs=epochs, batch_size=250)
    )
    return outcome(model, fit(model, beta, train, validation, recipe, args.bf16), train, test)


def gap_table(runs: list[Row]) -> str:
    rows = [
        [
            f"{beta:g}",
            *(f"{mean(run['test_risk'] - run[key] for run in group):.3f}" for key in ("train_risk", "balanced_risk")),
        ]
        for beta, group in by_beta(runs).items()
    ]
    return common.table(["β", "gap to the real training rows", "gap to the balanced rows"], rows)


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--full", action="store_true")
    arguments = common.parse(flags)
    results = Results(arguments.results, "appendix")
    table, every_run = [], []
    figure, axes = pyplot.subplots(2, 3, figsize=(12, 5.6), layout="constrained")
    for column, (name, (size, length, seeds)) in enumerate((FULL if arguments.full else SHORT).items()):
        runs = [
            results.get(
                lambda **job: run_one(arguments, **job), dataset=name, beta=b, examples=size, epochs=length, seed=s
            )
            for s, b in tqdm(list(product(range(seeds), BETAS[name])), name)
        ]
        draw_sweep(runs, name + ("" if arguments.full else " (shortened)"), *axes[:, column])
        every_run += runs
        best = max(runs, key=lambda row: row["validation"])
        table.append([name, size or "all", length, seeds, f"{best['accuracy']:.3f}", *correlations(runs)])
    figure.savefig(arguments.figures / "appendix.png", dpi=80)
    header = ["data", "examples", "epochs", "seeds", "test accuracy", "the paper's KL", "tightest upper", "lower"]
    common.publish(arguments, "appendix", common.table(header, table), every_run)
    tabular_runs = [run for run in every_run if run["dataset"] == "covertype"]
    common.publish(arguments, "covertype", gap_table(tabular_runs), tabular_runs)
