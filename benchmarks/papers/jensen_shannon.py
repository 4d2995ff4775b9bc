"""Figure 1 of the Jensen-Shannon paper, and its two bounds on a real learner."""

import math

import torch
from matplotlib import pyplot
from scipy import integrate, stats
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import mireg
from mireg import bounds

from .. import common
from ..common.data import Split

BOUNDS = "mutual-information bound", "Jensen-Shannon bound"


def gaussian_mean(t: float, variance: float) -> dict[str, float]:
    """Section V: W = t Z₁ + (1 − t) Z₂ estimates a normal mean, under a squared loss clipped at c = σ / 4."""
    c, spread = math.sqrt(variance) / 4, t**2 + (1 - t) ** 2

    def risk(relative_variance: float) -> float:
        error = stats.norm(scale=math.sqrt(relative_variance * variance))
        return integrate.quad(lambda e: e**2 * error.pdf(e), -c, c)[0] + 2 * c**2 * error.sf(c)

    informations = [bounds.normal_information(weight / math.sqrt(spread)) for weight in (t, 1 - t)]
    return {
        "true gap": risk(spread + 1) - (risk(2 * (1 - t) ** 2) + risk(2 * t**2)) / 2,
        "mutual-information bound": bounds.mutual_information_bound([i.mutual for i in informations], c**2 / 2),
        "Jensen-Shannon bound": bounds.jensen_shannon_bound([i.jensen_shannon for i in informations], c**2 / 2),
    }


def losses_of_a_run(examples: int, seed: int) -> list[torch.Tensor]:
    """On the training and the held-out digits: one less the probability of the true class."""
    torch.manual_seed(seed)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    members, held_out = Split(x.float() / 16, y).draw(seed, examples, 300)
    model = mireg.attach(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model)
    list(common.train(model, criterion, torch.optim.Adam(model.parameters(), 1e-2), members, 50, 50))
    losses = (1 - mireg.predict(model, s.x).probs.gather(1, s.y[:, None]).squeeze(1) for s in (members, held_out))
    return [each.clamp(0, 1) for each in losses]


def learner(examples: int) -> common.Row:
    members, held_out = zip(*(losses_of_a_run(examples, seed) for seed in range(5)), strict=True)
    result = bounds.estimate_bounds(torch.stack(members), torch.stack(held_out))
    return {
        "measured gap": result.gap,
        "mutual-information bound": result.mutual_information_bound,
        "Jensen-Shannon bound": result.jensen_shannon_bound,
    }


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    weights = torch.linspace(0.02, 0.5, 25).tolist()
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    curves = common.Results(arguments.results, "jensen_shannon")
    for ax, variance in zip(axes, (1, 10), strict=True):
        rows = [curves.get(gaussian_mean, t=round(t, 2), variance=variance) for t in tqdm(weights)]
        lines = {name: [row[name] for row in rows] for name in ("true gap", *BOUNDS)}
        mireg.plot.sweep(weights, lines, xlabel="t", ylabel="generalization error", log=False, ax=ax)
        ax.set_title(f"σ² = {variance}")
    figure.savefig(arguments.figures / "jensen_shannon.png", dpi=80)
    results = common.Results(arguments.results, "learner")
    runs = [results.get(learner, examples=size) for size in tqdm([50, 200, 800])]
    columns = ["measured gap", *BOUNDS]
    table = [[run["examples"], *(f"{run[name]:.3f}" for name in columns)] for run in runs]
    common.publish(arguments, "learner", common.table(["training examples", *columns], table), runs)
