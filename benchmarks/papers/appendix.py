"""Figures 5 and 6 of the variational-classifiers paper: convolutional encoders, and Covertype with SMOTE.

The runs are shortened to suit a CPU. `--full` selects the paper's settings.
"""

import argparse
from itertools import product

import torch
from matplotlib import pyplot
from tqdm import tqdm

from .. import common
from ..common import Results, Row, data
from ..common.data import Split
from .encoders import Recipe, convolutional, fit, outcome, tabular
from .variational import correlations, draw_sweep

BETAS = {"mnist": (1e-4, 1e-3, 1e-2, 0.1), "cifar10": (1e-4, 1e-3, 1e-2, 0.1), "covertype": (1e-3, 1e-2, 0.1, 0.3, 0.9)}
# Training examples, epochs and seeds.
FULL = {"mnist": (59000, 50, 3), "cifar10": (49000, 50, 3), "covertype": (None, 200, 4)}
SHORT = {"mnist": (4000, 20, 1), "cifar10": (3000, 12, 1), "covertype": (20000, 40, 2)}


def run_one(args: argparse.Namespace, dataset: str, beta: float, examples: int | None, epochs: int, seed: int) -> Row:
    torch.manual_seed(seed)
    if dataset == "covertype":
        from imblearn.over_sampling import SMOTE

        rows = data.covertype(args.data)
        held_out = len(rows) // 5
        train, validation, test = data.standardize(
            *rows.draw(seed, examples or len(rows) - held_out - 1000, 1000, held_out)
        )
        train = Split(*map(torch.tensor, SMOTE(random_state=seed).fit_resample(train.x.numpy(), train.y.numpy())))
        (train,) = train.draw(seed, len(train))
        model, recipe = tabular(), Recipe(epochs=epochs, batch_size=1024)
    else:
        pool, test = data.images(dataset, args.data)
        splits = *pool.draw(seed, examples or 0, 1000), test if args.full else test[:2000]
        train, validation, test = (split.map(lambda x: x / 255 - 0.5 * (dataset == "cifar10")) for split in splits)
        model = convolutional(dataset)
        recipe = (
            Recipe(epochs=epochs, batch_size=32)
            if dataset == "mnist"
            else Recipe(lr=5e-4, epochs=epochs, batch_size=250)
        )
    best = fit(model, beta, train, validation, recipe, args.bf16 and dataset != "covertype")
    return outcome(model, best, train, test)


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--full", action="store_true")
    arguments = common.parse(flags)
    results, table = Results(arguments.results, "appendix"), []
    figure, axes = pyplot.subplots(2, 3, figsize=(12, 5.6), layout="constrained")
    for column, (name, (size, length, seeds)) in enumerate((FULL if arguments.full else SHORT).items()):
        runs = [
            results.get(
                lambda **job: run_one(arguments, **job), dataset=name, beta=b, examples=size, epochs=length, seed=s
            )
            for s, b in tqdm(list(product(range(seeds), BETAS[name])), name)
        ]
        draw_sweep(runs, name + ("" if arguments.full else " (shortened)"), *axes[:, column])
        best = max(runs, key=lambda row: row["validation"])
        table.append([name, size or "all", length, seeds, f"{best['accuracy']:.3f}", *correlations(runs)])
    figure.savefig(arguments.figures / "appendix.png", dpi=80)
    header = ["data", "examples", "epochs", "seeds", "test accuracy", "the paper's KL", "tightest upper", "lower"]
    common.publish(arguments, "appendix", common.table(header, table))
