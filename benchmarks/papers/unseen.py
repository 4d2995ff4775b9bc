"""The paper says that the information on the test set matches that on the training set. Shortened runs on MNIST."""

import argparse
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from matplotlib import pyplot
from tqdm import tqdm

import mireg

from .. import common
from ..common import data
from .encoders import Recipe, dense, fit, prepare
from .variational import BETAS, ENCODERS

EPOCHS = 30
SETS = "training", "test"


def run(args: argparse.Namespace, encoder: str, beta: float) -> common.Row:
    torch.manual_seed(0)
    pool, test = data.images("mnist", args.data)
    recipe = replace(Recipe(), epochs=EPOCHS)
    train, validation, test = prepare(recipe, *pool.draw(0, 5000, 500), test[:5000])
    model = dense(encoder, train.x.shape[1]).to(args.device)
    fit(model, beta, train, validation, recipe, args.bf16)
    row = {}
    for name, split in zip(SETS, (train, test), strict=True):
        metric = mireg.MutualInformation("marginal" if encoder == "rbm" else "kl")
        with torch.no_grad():
            for x, _ in split.batches():
                metric.update(model.eval()(x.to(args.device)))
        row[name] = metric.compute().item()
    return row


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    results = common.Results(arguments.results, "unseen")
    for name, at in tqdm(list(product(ENCODERS, range(6))), unit="run"):
        results.get(partial(run, arguments), encoder=name, beta=BETAS[name][at])
    figure, axes = pyplot.subplots(1, 3, figsize=(12, 3), layout="constrained")
    rows = []
    for name, ax in zip(ENCODERS, axes, strict=True):
        runs = results.select(encoder=name)
        roots = {f"{each} set": [row[each] ** 0.5 for row in runs] for each in SETS}
        mireg.plot.sweep(BETAS[name], roots, ylabel="√ of the paper's KL", ax=ax).set_title(name)
        ax.lines[1].set_linestyle("--")
        ratios = [row["test"] / row["training"] for row in runs]
        rows.append([name, f"{min(ratios):.2f} to {max(ratios):.2f}"])
    figure.savefig(arguments.figures / "unseen.png", dpi=80)
    table = common.table(["encoder", "the test set's KL over the training set's"], rows)
    common.publish(arguments, "unseen", table, results.select())
