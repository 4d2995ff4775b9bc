"""Table 3 and Figures 1 to 4 of the variational-classifiers paper: three encoders on 5,000 MNIST or CIFAR-10 images."""

import argparse
from dataclasses import replace
from itertools import product
from statistics import mean, stdev

import torch
from matplotlib import pyplot
from scipy.stats import spearmanr
from tqdm import tqdm

import mireg

from .. import common
from ..common import Results, Row, data
from .encoders import Recipe, dense, fit, outcome, prepare

DATASETS, ENCODERS = ("mnist", "cifar10"), ("normal", "lognormal", "rbm")
SEEDS = 0, 1, 2
PAPER = dict(zip(product(DATASETS, ENCODERS), (0.951, 0.933, 0.936, 0.429, 0.446, 0.398), strict=True))
# The paper gives no grid. For the RBM, β is the weight decay.
BETAS = {"normal": (1e-4, 1e-3, 1e-2, 0.1, 0.3, 1.0), "rbm": (1e-5, 1e-4, 1e-3, 1e-2, 0.03, 0.1)}
BETAS["lognormal"] = BETAS["normal"]
# Departures from the paper's recipe, where that falls short: the settings, and the values of β tried.
CHANGES: dict[tuple[str, str], dict[str, tuple[Row, tuple[float, ...]]]] = {
    ("mnist", "rbm"): {"CD-5, 100 epochs": ({"steps": 5, "epochs": 100}, (1e-4,))},
    ("cifar10", "normal"): {"mirrored copies, 20 epochs": ({"mirror": True, "epochs": 20}, (1e-3,))},
    ("cifar10", "lognormal"): {"mirrored copies, 20 epochs": ({"mirror": True, "epochs": 20}, (1e-4,))},
    ("cifar10", "rbm"): {
        "learning rate 0.01, 100 epochs": ({"rbm_lr": 0.01, "epochs": 100}, (1e-4,)),
        "that rate, mirrored copies, 40 epochs": ({"rbm_lr": 0.01, "mirror": True, "epochs": 40}, (1e-4,)),
    },
}


def recipe_for(dataset: str, encoder: str, change: str) -> Recipe:
    # On CIFAR-10's validation set, centred pixels did better than pixels in [0, 1]. The RBM needs the latter.
    recipe = Recipe(centred=dataset == "cifar10" and encoder != "rbm")
    return recipe if change == "none" else replace(recipe, **CHANGES[dataset, encoder][change][0])


def run_all(args: argparse.Namespace, results: Results) -> None:
    def run(dataset: str, encoder: str, change: str, beta: float, seed: int) -> Row:
        torch.manual_seed(seed)
        pool, test = data.images(dataset, args.data)
        train, validation = pool.draw(seed, 5000, 2000)
        recipe = recipe_for(dataset, encoder, change)
        train, validation, test = prepare(recipe, train, validation, test)
        model = dense(encoder, train.x.shape[1]).to(args.device)
        return {
            "bf16": args.bf16,
            **outcome(model, fit(model, beta, train, validation, recipe, args.bf16), train, test),
        }

    jobs = []
    for seed, dataset, encoder in product(args.seeds, args.datasets, args.encoders):
        grids = {change: betas for change, (_, betas) in CHANGES.get((dataset, encoder), {}).items()}
        grids = grids if len(args.grid) == len(BETAS[encoder]) else {}
        for change, betas in {"none": [BETAS[encoder][at] for at in args.grid], **grids}.items():
            jobs += [{"dataset": dataset, "encoder": encoder, "change": change, "beta": b, "seed": seed} for b in betas]
    for job in tqdm(jobs, unit="run"):
        results.get(run, **job)


def by_beta(rows: list[Row]) -> dict[float, list[Row]]:
    return {beta: [row for row in rows if row["beta"] == beta] for beta in sorted({row["beta"] for row in rows})}


def means(rows: list[Row]) -> dict[str, torch.Tensor]:
    """Each measurement along the sweep, averaged over the seeds that were run."""
    groups = by_beta(rows)
    keys = "beta", "train_risk", "test_risk", "paper_kl", "upper", "lower"
    curves = {key: torch.tensor([mean(row[key] for row in group) for group in groups.values()]) for key in keys}
    return {**curves, "gap": curves["test_risk"] - curves["train_risk"]}


def draw_sweep(rows: list[Row], title: str, gap_axes: pyplot.Axes, information_axes: pyplot.Axes) -> None:
    curves = means(rows)
    gap_axes.set_prop_cycle(color=["0.2"])  # The colours are kept for the bounds.
    mireg.plot.sweep(curves["beta"], {"gap": curves["gap"]}, xlabel="β", ylabel="gap (nats)", ax=gap_axes)
    names = {"the paper's KL": "paper_kl", "tightest upper bound": "upper", "lower bound": "lower"}
    roots = {name: curves[key].clamp_min(0).sqrt() for name, key in names.items()}
    mireg.plot.sweep(curves["beta"], roots, xlabel="β", ylabel="√ of a bound on I(X;U)", ax=information_axes)
    gap_axes.set_title(title)
    if not information_axes.get_subplotspec().is_first_col():
        information_axes.get_legend().remove()


def correlations(rows: list[Row]) -> list[str]:
    curves = means(rows)
    return [f"{spearmanr(curves['gap'], curves[key]).statistic:+.2f}" for key in ("paper_kl", "upper", "lower")]


def accuracy_row(dataset: str, encoder: str, change: str, rows: list[Row]) -> list[str]:
    seeds = max(map(len, by_beta(rows).values()))
    complete = [group for group in by_beta(rows).values() if len(group) == seeds]
    best = max(complete, key=lambda group: mean(row["validation"] for row in group))
    scores = [row["accuracy"] for row in best]
    ours = f"{mean(scores):.3f}" + (f" ± {stdev(scores):.3f}" if seeds > 1 else "")
    return [dataset, encoder, change, f"{best[0]['beta']:g}", ours, str(PAPER[dataset, encoder])]


def bracket_table(runs: list[Row]) -> str:
    rows = []
    for run in sorted(runs, key=lambda run: run["beta"]):
        estimates = f"{run['lower']:.2f} to {run['upper']:.2f}"
        rows.append(
            [f"{run['beta']:g}", f"{run['paper_kl']:.2f}", estimates, "{:.2f} to {:.2f}".format(*run["interval"])]
        )
    return common.table(["β", "the paper's KL", "estimated bounds", "95% interval"], rows)


def is_whole(results: Results) -> bool:
    """Whether every cell of the paper's recipe has all its values of β and all its seeds."""
    return all(
        results.select(dataset=dataset, encoder=encoder, change="none", beta=beta, seed=seed)
        for dataset, encoder, seed in product(DATASETS, ENCODERS, SEEDS)
        for beta in BETAS[encoder]
    )


def report(args: argparse.Namespace, results: Results) -> None:
    accuracies, ranks = [], []
    sweeps, grid = pyplot.subplots(4, 3, figsize=(12, 11), layout="constrained")
    fits, fit_axes = pyplot.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for (row, dataset), (column, encoder) in product(enumerate(DATASETS), enumerate(ENCODERS)):
        for change in "none", *CHANGES.get((dataset, encoder), {}):
            if rows := results.select(dataset=dataset, encoder=encoder, change=change):
                accuracies.append(accuracy_row(dataset, encoder, change, rows))
        if len(by_beta(rows := results.select(dataset=dataset, encoder=encoder, change="none"))) < 2:
            continue
        ranks.append([dataset, encoder, *correlations(rows)])
        draw_sweep(rows, f"{dataset}, {encoder}", grid[2 * row, column], grid[2 * row + 1, column])
        if dataset == "mnist":
            curves = means(rows)
            a, b, _ = mireg.bounds.tightest_fit(curves["paper_kl"], curves["gap"])
            bound = curves["train_risk"] + a * curves["paper_kl"].sqrt() + b
            lines = {"test risk": curves["test_risk"], f"training risk + {a:.3f} √I {b:+.2f}": bound}
            mireg.plot.sweep(curves["beta"], lines, xlabel="β", ylabel="nats", ax=fit_axes[column]).set_title(encoder)
    whole = is_whole(results)
    if whole:
        sweeps.savefig(args.figures / "sweeps.png", dpi=80)
        fits.savefig(args.figures / "fits.png", dpi=80)
    header = ["data", "encoder", "change", "β", "test accuracy", "paper"]
    common.publish(args, "table3", common.table(header, accuracies), results.select(), whole=whole)
    header = ["data", "encoder", "the paper's KL", "tightest upper bound", "lower bound"]
    common.publish(args, "correlations", common.table(header, ranks), results.select(change="none"), whole=whole)
    first_seed = results.select(dataset="mnist", encoder="normal", change="none", seed=0)
    if first_seed:
        common.publish(args, "mnist_bracket", bracket_table(first_seed), first_seed, whole=whole)


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS)
    flags.add_argument("--encoders", nargs="+", choices=ENCODERS, default=ENCODERS)
    flags.add_argument("--seeds", nargs="*", type=int, default=SEEDS, help="none only redraws the report")
    flags.add_argument("--grid", nargs="*", type=int, default=range(6), help="which of the six values of β, by index")
    arguments = common.parse(flags)
    run_all(arguments, Results(arguments.results, "variational"))
    report(arguments, Results(arguments.results, "variational"))
