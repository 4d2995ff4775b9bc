"""What is particular to the Gaussian and the log-normal layer."""

import math

import torch
from scipy import integrate, stats
from torch import nn

import mireg


def test_latent_gaussian_variance_is_bounded():
    scale = mireg.GaussianBottleneck(4, 8).posterior(1e6 * torch.randn(100, 4)).scale
    assert scale.min() > 1e-4 and scale.max() <= 2


def test_lognormal_noise_is_bounded_and_keeps_signs_and_zeros():
    layer, x = mireg.LogNormalBottleneck(8, max_std=0.3), torch.randn(100, 8).round()
    nn.init.constant_(layer.noise.bias, 50)
    assert layer.posterior(x).scale.max() <= 0.3 + 1e-7
    assert torch.equal(layer(x).sign(), x.sign())


def test_lognormal_rate_counts_the_sign_pattern():
    """Uniform signs and zeros of one magnitude pass log 3 nats a unit, however loud the noise is."""
    layer = mireg.LogNormalBottleneck(4)
    for _ in range(60):
        rate = mireg.rate(layer(torch.randint(-1, 2, (2000, 4)).float())).mean()
    assert 4 * math.log(3) - 0.02 < rate < 4 * math.log(3) + 0.1


def test_lognormal_rate_matches_quadrature():
    layer, x = mireg.LogNormalBottleneck(1, prior="standard").double(), torch.tensor([[-2.0]]).double()
    posterior = layer.posterior(x)
    q, p = stats.lognorm(posterior.scale.item(), scale=posterior.loc.exp().item()), stats.lognorm(1)
    expected = integrate.quad(lambda u: q.pdf(u) * (q.logpdf(u) - p.logpdf(u) + math.log(3)), 1e-3, 100)[0]
    assert abs(mireg.rate(layer(x)).item() - expected) < 1e-5


def test_lognormal_passes_a_gradient_to_exact_zeros():
    x = torch.zeros(3, 4, requires_grad=True)
    mireg.LogNormalBottleneck(4)(x).sum().backward()
    assert x.grad.min() > 0


def test_lognormal_rate_has_no_spike_in_its_gradient_near_zero():
    layer, x = mireg.LogNormalBottleneck(4, prior="standard"), torch.tensor([[1.0, -2.0, 1e-6, -1e-3]])
    nn.init.zeros_(layer.noise.up)
    (gradient,) = torch.autograd.grad(mireg.rate(layer(x.requires_grad_())), x)
    exact = layer.posterior(x).loc / x  # Of (loc² + α²) / 2 − log α, for a constant α.
    assert torch.allclose(gradient[0, :2], exact[0, :2]) and not gradient[0, 2:].any()
