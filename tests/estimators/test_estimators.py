"""The estimators on channels of known information, and against brute force."""

import math
from itertools import product

import pytest
import torch
from mireg.metrics.pairwise import Kernel
from mireg.metrics.posteriors import Posteriors
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.testing import assert_close

import mireg
from benchmarks.estimators.channels import CHANNELS, linear_gaussian

pytestmark = pytest.mark.filterwarnings("ignore:The contrastive bound is at its ceiling")


def estimate(estimator, *posteriors, **options):
    metric = mireg.MutualInformation(estimator, **options)
    for posterior in posteriors:
        metric.update(posterior)
    return metric.compute().item()


@pytest.mark.parametrize("name", CHANNELS)
def test_every_bound_is_on_its_side(name):
    truth, draw = CHANNELS[name]()
    posterior = draw(20000)[1]
    assert estimate("marginal", posterior) > 0.98 * truth
    if not isinstance(posterior, Bernoulli):
        value = estimate("covariance", posterior)
        assert value > 0.98 * truth and (name.startswith("mixture") or value < 1.02 * truth)
    lower, upper = Kernel(Posteriors.of(posterior).by_example()[:2048], seed=0).bracket()
    assert lower.mean() < truth + 3 * lower.std() / 2048**0.5
    assert upper.mean() > truth - 3 * upper.std() / 2048**0.5
    if truth < 4:
        assert upper.mean() - lower.mean() < 0.1 * truth


def test_covariance_corrects_for_few_examples_or_refuses():
    truth, draw = linear_gaussian(64, 50.0)
    posteriors = [draw(160)[1] for _ in range(40)]
    plug_in = sum(0.5 * (torch.eye(64) + (p.loc / p.scale).T.cov()).logdet() for p in posteriors) / 40
    assert plug_in < truth - 2
    assert sum(estimate("covariance", p) for p in posteriors) / 40 == pytest.approx(truth, abs=0.25)
    with pytest.raises(ValueError, match=r'too few.*"marginal"'):
        estimate("covariance", draw(40)[1])


def test_marginal_is_the_kl_to_the_fitted_prior():
    normal = Normal(torch.randn(50, 3) + 2, torch.rand(50, 3) + 0.1)
    prior = Normal(normal.loc.mean(0), (normal.loc.var(0, correction=0) + normal.variance.mean(0)).sqrt())
    assert estimate("marginal", normal) == pytest.approx(kl_divergence(normal, prior).sum(1).mean().item(), rel=1e-5)
    coins = Bernoulli(torch.rand(50, 3))
    expected = kl_divergence(coins, Bernoulli(coins.probs.mean(0).expand(50, 3))).sum(1).mean().item()
    assert estimate("marginal", *map(Bernoulli, coins.probs.split(7))) == pytest.approx(expected, rel=1e-5)


def test_signs_and_zeros_are_counted():
    """Features of ±5 and 0 pass log 3 nats a unit through multiplicative noise."""
    layer = mireg.LogNormalBottleneck(3)
    nn.init.zeros_(layer.noise.up)
    posterior = layer.posterior(5.0 * torch.randint(-1, 2, (3000, 3)))
    for estimator in "marginal", "covariance", "leave_one_out", "contrastive":
        assert estimate(estimator, posterior) == pytest.approx(3 * math.log(3), abs=0.03)


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
def test_the_kernel_matches_broadcast_log_prob(family):
    loc = torch.randn(600, 5, dtype=torch.float64)
    posterior = Normal(loc + 30, loc.flip(0).sigmoid()) if family == "normal" else Bernoulli(logits=loc)
    kernel = Kernel(Posteriors.of(posterior).by_example(), seed=0)
    code = kernel.statistics[:, :5] + (posterior.loc.mean(0) if family == "normal" else 0)
    log_q = posterior.log_prob(code[:, None]).sum(-1)
    assert_close(kernel.bracket()[0], log_q.diagonal() - log_q.logsumexp(1) + math.log(600))
    others = log_q.masked_fill(torch.eye(600, dtype=torch.bool), -math.inf).logsumexp(1)
    assert (kernel.bracket()[1] <= log_q.diagonal() - others + math.log(600) + 1e-9).all()


@pytest.mark.parametrize("estimator", ["marginal", "covariance"])
def test_moments_depend_on_neither_batching_nor_order_nor_offset(estimator):
    loc = 1e-2 * torch.randn(1000, 4, dtype=torch.float64)
    expected = estimate(estimator, Normal(loc, 1e-2))
    for size, offset in product([1, 37], [0, 1e4]):
        batches = (Normal(rows + offset, 1e-2) for rows in loc[torch.randperm(1000)].split(size))
        assert estimate(estimator, *batches) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("estimator", ["leave_one_out", "contrastive"])
def test_pairwise_estimators_are_seeded_and_exact_at_any_offset(estimator):
    loc = 1e-2 * torch.randn(3000, 4, dtype=torch.float64)
    state = torch.get_rng_state()
    values = [estimate(estimator, Normal(loc + at, 1e-2), examples=500, seed=s) for at, s in [(0, 0), (1e4, 0), (0, 1)]]
    assert values[0] == pytest.approx(values[1], rel=1e-6) and values[0] != values[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("by_forward", [False, True])
def test_the_reservoir_is_uniform_and_bounded(by_forward):
    metric = mireg.MutualInformation("contrastive", examples=400)
    for rows in torch.arange(10000.0).split(50):
        (metric if by_forward else metric.update)(Normal(rows[:, None], 1.0))
        assert sum(map(len, metric.parts)) <= 3 * 500
    kept = metric.summary.read(metric.parts, (2, 1))[:, 0, 0]
    assert len(kept) == 400 and (kept % 50).unique().numel() > 45
    assert_close(kept.histc(4, 0, 10000), torch.full((4,), 100.0).double(), atol=30, rtol=0)


@pytest.mark.parametrize("estimator", ["marginal", "covariance", "leave_one_out"])
def test_memory_is_flat_to_a_million_examples(estimator):
    metric, sizes = mireg.MutualInformation(estimator), set()
    for _ in range(100):
        metric.update(Normal(torch.randn(10000, 2), 1.0))
        sizes.add(sum(part.untyped_storage().nbytes() for part in metric.parts))
    assert len(sizes) == 1


def test_the_lower_bound_reports_its_ceiling():
    with pytest.warns(UserWarning, match="ceiling, log 100"):
        assert estimate("contrastive", Normal(torch.randn(100, 8), 1e-3)) == pytest.approx(math.log(100))


@pytest.mark.parametrize(("correlation", "expected"), [(0.5, 0.036921), (0.9, 0.214553)])
def test_jensen_shannon_information_of_a_bivariate_normal(correlation, expected):
    metric = mireg.JensenShannonInformation(examples=3000)
    metric.update(Normal(correlation * torch.randn(3000, 1), math.sqrt(1 - correlation**2)))
    assert metric.compute().item() == pytest.approx(expected, rel=0.06)


def test_positions_share_a_prior_and_padding_is_left_out():
    loc, mask = torch.randn(400, 3, 2), torch.ones(400, 3, dtype=torch.bool)
    flat = estimate("marginal", Normal(loc.flatten(0, 1), 1.0))
    assert estimate("marginal", Normal(loc, 1.0)) == pytest.approx(3 * flat)
    mask[:, 2] = False
    for estimator in "marginal", "covariance", "contrastive":
        metric = mireg.MutualInformation(estimator)
        metric.update(Normal(loc, 1.0), mask=mask)
        assert metric.compute().item() == pytest.approx(estimate(estimator, Normal(loc[:, :2], 1.0)))
    mask[0, 1] = False
    with pytest.raises(ValueError, match="one length"):
        metric.update(Normal(loc, 1.0), mask=mask)


@pytest.mark.parametrize(
    ("estimator", "posterior", "remedy"),
    [
        ("covariance", Normal(torch.zeros(2, 100_000), 1.0), "marginal"),
        ("covariance", Bernoulli(torch.full((2, 3), 0.5)), "leave_one_out"),
        ("leave_one_out", Normal(torch.zeros(2, 56, 56, 64), 1.0), "examples=83"),
        ("kl", Normal(torch.zeros(2, 3), 1.0), "marginal"),
    ],
)
def test_what_cannot_be_served_is_refused_at_once(estimator, posterior, remedy):
    with pytest.raises(ValueError, match=remedy):
        mireg.MutualInformation(estimator).update(posterior)
