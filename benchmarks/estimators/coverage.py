"""How often `measure`'s 95% bracket holds the truth, on channels of known information, through mireg's own layers."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from tqdm import tqdm

import mireg

from .. import common
from . import channels

RUNS = 50
ATOMS = 4000  # A feature's distribution is this many equally likely quantiles.


class Known(NamedTuple):
    information: float
    model: nn.Module
    draw: Callable[[int], Tensor]
    labels: Callable[[Tensor], Tensor] | None = None  # With these, the information is that about the label.
    note: str | None = None  # Words with which the report may flag the case instead.


class FixedNoise(mireg.StochasticBottleneck):
    def __init__(self, features: int, std: float) -> None:
        super().__init__(features)
        self.std = std

    def posterior(self, x: Tensor) -> Normal:
        return Normal(x, self.std)

    def prior(self) -> Normal:
        return Normal(0.0, 1 + self.std)


def _quantiles(shape: str) -> Tensor:
    levels = (torch.arange(ATOMS, dtype=torch.float64) + 0.5) / ATOMS
    normal = Normal(0.0, 1.0).icdf(levels)
    if shape == "heavy-tailed":  # Student's, with two degrees of freedom.
        return (2 * levels - 1) / (2 * levels * (1 - levels)).sqrt()
    return {"normal": normal, "sparse": (normal - 1.5).relu(), "binary": normal.sign()}[shape]


def _information_under_noise(values: Tensor, std: float) -> float:
    """Of one unit, by quadrature over the output."""
    values, counts = values.unique(return_counts=True)
    grid = torch.arange(values[0] - 9 * std, values[-1] + 9 * std, std / 4, dtype=torch.float64)
    density = Normal(values, std).log_prob(grid[:, None]).exp() @ (counts.double() / counts.sum())
    return torch.special.entr(density).sum().item() * std / 4 - math.log(2 * math.pi * math.e * std**2) / 2


def _independent(values: Tensor, units: int) -> Callable[[int], Tensor]:
    return lambda size: values[torch.randint(len(values), (size, units))].float()


def correlated(units: int, nats: float) -> Known:
    truth, draw = channels.linear_gaussian(units, nats)
    return Known(truth, FixedNoise(units, draw(1)[1].scale.flatten()[0].item()), lambda size: draw(size)[0].float())


def features(shape: str, units: int, std: float) -> Known:
    values = _quantiles(shape)
    return Known(units * _information_under_noise(values, std), FixedNoise(units, std), _independent(values, units))


def zero_rows(units: int, share: float) -> Known:
    """The default layer on rows of ±1. An all-zero row has almost no noise, so it is always told apart."""
    layer = mireg.GaussianBottleneck(units, initial_noise=3.0)
    nn.init.zeros_(layer.noise.up)
    values = _quantiles("binary")
    told_apart = torch.special.entr(torch.tensor([share, 1 - share])).sum().item()
    truth = told_apart + (1 - share) * units * _information_under_noise(values, 3.0)
    return Known(truth, layer, lambda size: _independent(values, units)(size) * (torch.rand(size, 1) > share))


def in_order(known: Known) -> Known:
    def draw(size: int) -> Tensor:
        x = known.draw(size)
        return x[x.square().sum(1).argsort()]

    return known._replace(draw=draw)


def signed(units: int, spread: float, zeros: float) -> Known:
    """The log-normal layer on log-normal magnitudes with random signs and exact zeros."""
    layer = mireg.LogNormalBottleneck(units, initial_noise=0.3)
    nn.init.zeros_(layer.noise.up)
    noise = layer.posterior(torch.ones(1, units)).scale[0, 0].item()
    probs = torch.tensor([(1 - zeros) * 0.02, zeros, (1 - zeros) * 0.98])
    truth = units * (torch.special.entr(probs).sum().item() + (1 - zeros) * math.log1p((spread / noise) ** 2) / 2)

    def draw(size: int) -> Tensor:
        return (torch.distributions.Categorical(probs).sample((size, units)) - 1) * (
            spread * torch.randn(size, units)
        ).exp()

    return Known(truth, layer, draw)


def coins(shape: str, units: int, gain: float) -> Known:
    layer = mireg.BernoulliRBMBottleneck(units)
    layer.weight.data = gain * torch.eye(units)
    values = _quantiles(shape)
    each = torch.distributions.Bernoulli(logits=gain * values)
    truth = units * (torch.distributions.Bernoulli(each.probs.mean()).entropy() - each.entropy().mean()).item()
    return Known(truth, layer, _independent(values, units))


def near_copies(views: int, apart: float) -> Known:
    """Views of each input, which are standard normal by themselves."""

    def draw(size: int) -> Tensor:
        shared = torch.randn(size // views, 1, 16) * math.sqrt(1 - apart**2)
        return (shared + apart * torch.randn(size // views, views, 16)).flatten(0, 1)

    return Known(8 * math.log(26), FixedNoise(16, 0.2), draw, note="near-copies")


def rare_cluster() -> Known:
    """One input in 200 lies far from the others, which are all but alike, and is spread widely."""
    share, units, spread = 0.005, 64, 10.0
    truth = (
        torch.special.entr(torch.tensor([share, 1 - share])).sum().item() + share * units * math.log1p(spread**2) / 2
    )

    def draw(size: int) -> Tensor:
        return (spread * torch.randn(size, units)).where(torch.rand(size, 1) < share, 1e-3 * torch.randn(size, units))

    return Known(truth, FixedNoise(units, 1.0), draw)


class Around(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.in_features = 3
        self.layer = FixedNoise(3, 10.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + 1000 * x.detach()


def bypassed() -> Known:
    """The truth is the prediction's. A softmax reads two directions."""
    return Known(math.log1p(100.1**2), Around(), lambda size: torch.randn(size, 3), note="A path goes around")


class Positional(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.in_features = 4
        self.layer = FixedNoise(4, 1.0)
        self.head = nn.Linear(4, 4, bias=False)
        nn.init.eye_(self.head.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x) + 9 * torch.eye(4, device=x.device))


def positional() -> Known:
    """A tagger whose labels depend on the position alone."""
    return Known(0.0, Positional(), lambda size: torch.randn(size, 4, 4), lambda x: torch.arange(4).expand(len(x), 4))


# The family, the features, the number of examples, and the channel.
CASES: list[tuple[str, str, int, Callable[[], Known]]] = [
    *(("Gaussian", "correlated", size, partial(correlated, 2, 0.1)) for size in (100, 1000, 20000)),
    *(("Gaussian", "correlated", size, partial(correlated, 2, 5)) for size in (100, 2000)),
    ("Gaussian", "correlated", 1000, partial(correlated, 16, 1)),
    ("Gaussian", "correlated", 1000, partial(correlated, 16, 50)),
    *(("Gaussian", "correlated", 100, partial(correlated, 512, nats)) for nats in (0.1, 10, 50)),
    ("Gaussian", "correlated", 1000, partial(correlated, 512, 1)),
    ("Gaussian", "sparse", 100, partial(features, "sparse", 512, 0.4)),
    ("Gaussian", "sparse", 100, partial(features, "sparse", 2, 0.3)),
    ("Gaussian", "sparse", 1000, partial(features, "sparse", 32, 0.5)),
    *(("Gaussian", "heavy-tailed", size, partial(features, "heavy-tailed", 2, 4.0)) for size in (100, 2000)),
    ("Gaussian", "heavy-tailed", 300, partial(features, "heavy-tailed", 64, 2.0)),
    *(("Gaussian", "2% zero rows", size, partial(zero_rows, 24, 0.02)) for size in (100, 500)),
    ("Gaussian", "sorted by scale, 30% zero rows", 500, lambda: in_order(zero_rows(24, 0.3))),
    ("log-normal", "signed", 100, partial(signed, 2, 0.1, 0.0)),
    ("log-normal", "signed, sorted by scale", 2000, lambda: in_order(signed(4, 0.5, 0.3))),
    ("log-normal", "sparse", 100, partial(signed, 256, 0.5, 0.97)),
    ("RBM", "normal", 100, partial(coins, "normal", 2, 0.8)),
    ("RBM", "heavy-tailed, sorted by scale", 2000, lambda: in_order(coins("heavy-tailed", 8, 2.0))),
    ("RBM", "sparse", 100, partial(coins, "sparse", 512, 5.0)),
    ("Gaussian", "normal, very wide", 100, partial(features, "normal", 1024, 0.5)),
    ("Gaussian", "two views, 0.001 apart", 1000, partial(near_copies, 2, 0.001)),
    ("Gaussian", "five views, 0.3 apart", 1000, partial(near_copies, 5, 0.3)),
    ("Gaussian", "a path around the layer", 200, bypassed),
    ("Gaussian", "labels that follow the position", 200, positional),
    ("Gaussian", "a cluster of 0.5%", 200, rare_cluster),
]


def coverage(args: argparse.Namespace, build: Callable[[], Known], examples: int, runs: int) -> common.Row:
    known = build()
    brackets, flags = [], []
    for seed in tqdm(range(runs), leave=False, disable=None):
        torch.manual_seed(seed)
        batches = [x if known.labels is None else (x, known.labels(x)) for x in known.draw(examples).split(250)]
        report = mireg.measure(nn.Sequential(known.model).to(args.device), batches, seed=seed)
        bracket = report.prediction if isinstance(known.model, Around) else (report.lower, report.upper)
        brackets.append(tuple(map(float, bracket if known.labels is None else (report.label, report.label_entropy))))
        flags.append(any(known.note in note for note in report.notes if known.note))
    lowers, uppers = zip(*brackets, strict=True)
    held = mean(lower <= known.information <= upper for lower, upper in brackets)
    return {
        "units": known.model.in_features,
        "truth": known.information,
        "held": held,
        "flagged": mean(flags),
        "lower": mean(lowers),
        "upper": mean(uppers) if max(uppers) < math.inf else None,
    }


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--runs", type=int, default=RUNS)
    arguments = common.parse(flags)
    results = common.Results(arguments.results, "coverage")
    rows = []
    for index, (family, inputs, size, channel) in enumerate(tqdm(CASES, unit="channel")):
        settings = {"case": index, "family": family, "features": inputs, "examples": size, "runs": arguments.runs}
        rows.append(
            results.get(
                lambda channel=channel, size=size, **_: coverage(arguments, channel, size, arguments.runs), **settings
            )
        )
    header = ["family", "features", "units", "examples", "truth", "mean bracket", "held"]
    cells = [
        [
            row["family"],
            row["features"],
            row["units"],
            f"{row['examples']:,}",
            f"{row['truth']:.3g}",
            f"{row['lower']:.3g} to {math.inf if row['upper'] is None else row['upper']:.3g}",
            f"{row['held']:.0%}" + (f", flagged in {row['flagged']:.0%}" if row["flagged"] else ""),
        ]
        for row in rows
    ]
    common.publish(arguments, "coverage", common.table(header, cells), rows, whole=arguments.runs == RUNS)
    shares = sorted(row["held"] for row in rows)
    counts = [[f"{share:.0%}", shares.count(share)] for share in dict.fromkeys(reversed(shares))]
    summary = common.table(["runs in which the interval held", "channels"], counts)
    common.publish(arguments, "coverage_summary", summary, rows, whole=arguments.runs == RUNS)
