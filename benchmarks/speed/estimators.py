"""The metrics and `measure`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.testing import assert_close
from torchmetrics import MeanMetric

import mireg

from . import rivals
from .timing import Case


def _stream(estimator: str, posterior: Normal, examples: int = 4096) -> Tensor:
    metric = mireg.MutualInformation(estimator, examples=examples)
    for loc, scale in zip(posterior.loc.split(1000), posterior.scale.split(1000), strict=True):
        metric.update(Normal(loc, scale, validate_args=False))
    return metric.compute()


def estimators() -> Iterator[Case]:
    size, rows = 2048, 256
    posterior = Normal(0.1 * torch.randn(size, 256), 0.9 + 0.01 * torch.rand(size, 256), validate_args=False)
    assert_close(rivals.broadcast_contrastive(posterior, size), _stream("contrastive", posterior), rtol=0.12, atol=0)
    rival = {"broadcast `log_prob`": partial(rivals.broadcast_contrastive, posterior, rows)}
    ours = partial(_stream, "contrastive", posterior, size)
    yield Case("contrastive bound, 2,048×256", ours, rival, dict.fromkeys(rival, rows / size), counted=False)
    for estimator in "covariance", "leave_one_out":
        short, long = (Normal(torch.randn(size, 32), 1.0) for size in (10**5, 10**6))
        rival = {"10 streams of 10⁵": partial(_stream, estimator, short)}
        yield Case(f"{estimator}, a stream of 10⁶", partial(_stream, estimator, long), rival, dict.fromkeys(rival, 0.1))
    model = mireg.attach(nn.Linear(512, 10))
    for mode in "training", "eval":
        mireg.rate(model.train()(torch.randn(64, 512)))
        output = model.train(mode == "training")(torch.randn(64, 512))
        rival = {"`MeanMetric` of known rates": partial(MeanMetric().update, mireg.rate(output).detach())}
        yield Case(f"metric update, {mode}", partial(mireg.MutualInformation().update, output), rival, counted=False)
