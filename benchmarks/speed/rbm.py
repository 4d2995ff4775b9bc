"""Time RBM training to a common pseudo-likelihood, beside scikit-learn and learnergy."""

import logging
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.neural_network import BernoulliRBM
from torch import Tensor

import mireg

from ..common import data

EPOCHS = 6
# One epoch of training, which returns the weights, the hidden bias and the visible bias.
Epoch = Callable[[], tuple[Tensor, ...]]


def pseudo_likelihood(x: Tensor, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor) -> float:
    """One judge for all three: the same examples, each with the same random bit flipped."""
    bit = torch.randint(x.shape[1], (len(x), 1), generator=torch.Generator().manual_seed(0))
    flipped = x.scatter(1, bit, 1 - x.gather(1, bit))
    energies = [-v @ visible_bias - F.softplus(v @ weight.T + hidden_bias).sum(1) for v in (x, flipped)]
    return x.shape[1] * F.logsigmoid(energies[1] - energies[0]).mean().item()


def trainers(x: Tensor, hidden: int, lr: float) -> dict[str, Epoch]:
    """Each library's default algorithm, at the same learning rate and batch size."""
    ours = mireg.BernoulliRBMBottleneck(x.shape[1], hidden)
    scikit = BernoulliRBM(hidden, learning_rate=lr, random_state=0)

    def with_mireg() -> tuple[Tensor, ...]:
        ours.fit(x, epochs=1, lr=lr, progress=False)
        return ours.weight, ours.hidden_bias, ours.visible_bias

    def with_scikit() -> tuple[Tensor, ...]:
        for batch in x.split(100):
            scikit.partial_fit(batch.numpy())
        return tuple(
            torch.from_numpy(each).float()
            for each in (scikit.components_, scikit.intercept_hidden_, scikit.intercept_visible_)
        )

    try:
        from learnergy.models.bernoulli import RBM
    except ImportError:
        warnings.warn("Skipping a rival: pip install learnergy", stacklevel=1)
        return {"mireg": with_mireg, "scikit-learn": with_scikit}
    logging.disable(logging.INFO)
    peer = RBM(x.shape[1], hidden, learning_rate=lr, momentum=0.5)

    def with_learnergy() -> tuple[Tensor, ...]:
        peer.fit(torch.utils.data.TensorDataset(x, x[:, 0]), batch_size=100, epochs=1)
        return peer.W.T, peer.b, peer.a

    return {"mireg": with_mireg, "scikit-learn": with_scikit, "learnergy": with_learnergy}


def compare(folder: Path) -> list[tuple[str, str, float, float]]:
    """For each size and rival: our time and theirs, to the best score that both reach."""
    rows = []
    for name, hidden, examples, lr in ("mnist", 256, 5000, 0.1), ("cifar10", 1024, 2000, 0.01):
        images = (data.images(name, folder)[0].x[: examples + 5000].flatten(1) > 127).float()
        runs = trainers(images[:examples], hidden, lr)
        curves = {library: [(0.0, -torch.inf)] for library in runs}
        for _ in range(EPOCHS):
            for library, epoch in runs.items():
                start = time.perf_counter()
                parameters = epoch()
                seconds = curves[library][-1][0] + time.perf_counter() - start
                curves[library].append((seconds, pseudo_likelihood(images[examples:], *parameters)))
                time.sleep(0.2)  # Lets one library's spinning threads go idle before the next is timed.
        for rival in list(runs)[1:]:
            pair = curves["mireg"], curves[rival]
            goal = min(max(score for _, score in curve) for curve in pair)
            ours, theirs = (next(seconds for seconds, score in curve if score >= goal) for curve in pair)
            rows.append((f"RBM training, {images.shape[1]}×{hidden}", rival, ours, theirs))
    return rows
