"""A small model, and the oracle: the same model written out in full with torch.distributions."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Laplace, LogNormal, Normal, kl_divergence
from torch.testing import assert_close

import mireg

BETA = 0.1
FAMILIES = {
    "gaussian": mireg.GaussianBottleneck,
    "lognormal": mireg.LogNormalBottleneck,
    "rbm": mireg.BernoulliRBMBottleneck,
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(5, 6)
        self.fc = nn.Linear(6, 3)

    def forward(self, x):
        return self.fc(self.body(x).tanh())


class LaplaceBottleneck(mireg.StochasticBottleneck):
    def __init__(self, in_features, dim=-1):
        super().__init__(in_features, dim=dim)
        self.log_scale = nn.Parameter(torch.full((in_features,), -1.0))

    def posterior(self, x):
        return Laplace(self.features(x), self.log_scale.exp())

    def prior(self):
        return Laplace(torch.zeros_like(self.log_scale), 1.0)


def batch(size=4, *positions):
    return torch.randn(size, *positions, 5), torch.randint(3, (size, *positions))


def penalty(model, beta=BETA, **options):
    return mireg.InformationPenalty(nn.CrossEntropyLoss(), model, beta, **options)


def attached(kind="gaussian", model=None, **options):
    """A model whose layer is away from its initial state, with a marginal prior past its cold start."""
    model = mireg.attach(model or Net(), kind, **options)
    with torch.no_grad():
        for layer in mireg.bottlenecks(model).values():
            for parameter in layer.parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))
    mireg.rate(model(batch(32)[0]))
    return model


def explicit(layer, x):
    """A sample and each example's KL, without the layer's forward."""
    q = layer.posterior(x)
    if isinstance(q, Bernoulli):
        sample = (torch.rand(q.batch_shape, dtype=x.dtype) < q.probs) + q.probs - q.probs.detach()
    elif isinstance(q, (Normal, LogNormal, Laplace)):
        sample = q.rsample()
    else:
        sample = x * LogNormal(-q.scale.square() / 2, q.scale).rsample()
    return sample, kl_divergence(q, layer.prior().expand(q.batch_shape)).flatten(1).sum(1)


def kl_at(model, x, features=None):
    """The KL at each position of the layer in front of `model.fc`."""
    layer = model.fc.bottleneck
    posterior = layer.posterior(model.body(x).tanh() if features is None else features(x))
    return kl_divergence(posterior, layer.prior().expand(posterior.batch_shape)).sum(-1)


class Oracle:
    """Returns (logits, kl) from a copy of a `Net`'s weights. It runs no hook and reads no record."""

    def __init__(self, model):
        self.model = deepcopy(model)

    def __call__(self, x):
        total = 0
        for module in self.model.body, self.model.fc:
            if hasattr(module, "bottleneck"):
                x, kl = explicit(module.bottleneck, x)
                total = total + kl
            if hasattr(module, "bottleneck_map"):
                x = x @ module.bottleneck_map.weight.T
            x = F.linear(x, module.weight, module.bias)
            x = x.tanh() if module is self.model.body else x
        return x, total

    def loss(self, x, y):
        logits, kl = self(x)
        return F.cross_entropy(logits, y) + BETA * kl.mean()


def gradients(model):
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
    }


def agree(model, ours, theirs):
    """Check the loss and every gradient of `ours()` against `theirs(oracle)`, under the same noise."""
    oracle = Oracle(model)
    losses = []
    for run in ours, lambda: theirs(oracle):
        torch.manual_seed(1)
        losses.append(run())
        losses[-1].backward()
    assert_close(*losses, rtol=1e-4, atol=1e-5)
    assert_close(gradients(model), gradients(oracle.model), rtol=1e-3, atol=1e-5)
