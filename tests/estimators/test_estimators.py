"""The estimators on channels of known information, and against brute force."""

import math
from itertools import product

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, LogNormal, MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

import mireg
from mireg.estimators import mixture, pairwise
from mireg.estimators.codes import Codes
from mireg.estimators.kernels import correlated_normal, kernel_for
from tests.channels import coins, correlated

pytestmark = pytest.mark.filterwarnings("ignore:The contrastive bound is at its ceiling")


def estimate(estimator, *posteriors, **options):
    metric = mireg.MutualInformation(estimator, **options)
    for posterior in posteriors:
        metric.update(posterior)
    return metric.compute().item()


def kernel_of(posterior):
    codes = Codes.of(posterior)
    return kernel_for(codes.family, codes.by_example().double(), seed=0)


@pytest.mark.parametrize("channel", [(2, 0.1), (2, 5), (16, 1), (16, 50), (128, 5), (512, 10), "log-normal", "coins"])
def test_every_bound_is_on_its_side(channel):
    if channel == "coins":
        truth, posterior = coins(20000)
    else:
        units, truth = (8, 3) if channel == "log-normal" else channel
        posterior = correlated(units, truth, 20000)
        posterior = LogNormal(posterior.loc, posterior.scale) if channel == "log-normal" else posterior
        assert estimate("covariance", posterior) == pytest.approx(truth, rel=0.03)
    assert estimate("marginal", posterior) > 0.98 * truth
    codes = Codes.of(posterior)
    lower, upper = pairwise.bracket(kernel_for(codes.family, codes.by_example()[:2048], seed=0))
    assert lower.mean() < truth + 3 * lower.std() / 2048**0.5
    assert upper.mean() > truth - 3 * upper.std() / 2048**0.5
    if truth < 4:
        assert upper.mean() - lower.mean() < 0.1 * truth


def test_covariance_corrects_for_few_examples_or_refuses():
    posteriors = [correlated(64, 50.0, 160) for _ in range(40)]
    plug_in = sum(0.5 * (torch.eye(64) + (p.loc / p.scale).T.cov()).logdet() for p in posteriors) / 40
    assert plug_in < 48
    assert sum(estimate("covariance", p) for p in posteriors) / 40 == pytest.approx(50, abs=0.3)
    with pytest.raises(ValueError, match=r'too few.*"marginal"'):
        estimate("covariance", correlated(64, 50.0, 40))


def test_marginal_approaches_the_kl_to_the_best_factorized_prior():
    normal = Normal(torch.randn(5000, 3) + 2, torch.rand(5000, 3) + 0.1)
    prior = Normal(normal.loc.mean(0), (normal.loc.var(0, correction=0) + normal.variance.mean(0)).sqrt())
    assert 0 < estimate("marginal", normal) - kl_divergence(normal, prior).sum(1).mean() < 0.005
    flips = Bernoulli(torch.rand(5000, 3))
    best = kl_divergence(flips, Bernoulli(flips.probs.mean(0).expand(5000, 3))).sum(1).mean()
    assert 0 < estimate("marginal", *map(Bernoulli, flips.probs.split(700))) - best < 0.002


def test_marginal_is_not_low_on_few_sparse_examples():
    def sparse(size):
        return Normal((torch.randn(size, 512) - 2).relu(), 0.05)

    assert estimate("marginal", sparse(100)) > estimate("marginal", sparse(20000))


def test_the_mixture_prior_is_valid_and_finds_clusters():
    """Eight far clusters, each a Gaussian channel with 20 nats."""
    within = correlated(16, 20.0, 2000)
    loc = within.loc + 3 * torch.randn(8, 16, dtype=torch.float64)[torch.randint(8, (2000,))]
    terms = mixture.upper_terms(torch.stack([loc, within.scale], 1), torch.arange(2000), seed=0)
    assert 20 + math.log(8) < terms.mean() < estimate("covariance", Normal(loc, within.scale)) - 3


def test_signs_and_zeros_are_counted():
    """Features of ±5 and 0 pass log 3 nats a unit through multiplicative noise."""
    layer = mireg.LogNormalBottleneck(3)
    nn.init.zeros_(layer.noise.up)
    posterior = layer.posterior(5.0 * torch.randint(-1, 2, (3000, 3)))
    for estimator in "marginal", "covariance", "leave_one_out", "contrastive":
        assert estimate(estimator, posterior) == pytest.approx(3 * math.log(3), abs=0.03)


def posterior_and_code(family):
    """600 posteriors, and the codes that a kernel with seed 0 draws from them."""
    loc, generator = torch.randn(600, 3, dtype=torch.float64), torch.Generator().manual_seed(0)
    if family == "bernoulli":
        return Bernoulli(logits=loc), (torch.rand(600, 3, generator=generator) < loc.sigmoid()).double()
    noise = torch.randn(600, 3, generator=generator).double()
    if family == "signed":
        value = loc * (loc.abs() > 0.4)
        posterior = mireg.LogNormalBottleneck(3).double().posterior(value)
        return posterior, value.sign() * (posterior.loc + posterior.scale * noise).exp()
    scale = loc.flip(0).sigmoid()
    if family == "sharp":  # Ten equal rows with almost no noise, as all-zero features give.
        loc[:10], scale[:10] = 0, 5e-9
    return Normal(loc + 30 * (family == "normal"), scale), loc + 30 * (family == "normal") + scale * noise


def assert_matches_brute_force(kernel, log_q):
    own, size = log_q.diagonal(), len(log_q)
    control = kernel.own - kernel.reference - kernel.divergence
    expected = pairwise.with_less_noise(own - log_q.logsumexp(1) + math.log(size), control)
    assert_close(pairwise.bracket(kernel)[0], expected, atol=2e-3, rtol=0)
    assert abs(control.mean()) < 4 * control.std() / size**0.5


@torch.no_grad()
@pytest.mark.parametrize("family", ["normal", "sharp", "bernoulli", "signed"])
def test_the_kernel_matches_broadcast_log_prob(family):
    posterior, code = posterior_and_code(family)
    assert_matches_brute_force(kernel_of(posterior), posterior.log_prob(code[:, None]).sum(-1))


def test_the_kernel_with_full_covariances_matches_broadcast_log_prob():
    loc, factors = 2 * torch.randn(300, 3, dtype=torch.float64), torch.randn(300, 3, 6, dtype=torch.float64) / 3
    posterior = MultivariateNormal(loc, factors @ factors.mT)
    code = (
        loc
        + (posterior.scale_tril @ torch.randn(300, 3, 1, generator=torch.Generator().manual_seed(0)).double())[..., 0]
    )
    assert_matches_brute_force(
        correlated_normal(loc, posterior.covariance_matrix, 0), posterior.log_prob(code[:, None])
    )


def test_coarse_float32_products_do_not_change_a_bound():
    posterior = correlated(64, 3.0, 1000)
    expected = estimate("contrastive", posterior)
    torch.set_float32_matmul_precision("medium")
    try:
        assert estimate("contrastive", posterior) == pytest.approx(expected, abs=1e-3)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("estimator", ["marginal", "covariance"])
def test_moments_depend_on_neither_batching_nor_offset(estimator):
    loc = 1e-2 * torch.randn(1000, 4, dtype=torch.float64)
    expected = estimate(estimator, Normal(loc, 1e-2))
    for size, offset in product([1, 37], [0, 1e4]):
        assert estimate(estimator, *(Normal(rows + offset, 1e-2) for rows in loc.split(size))) == pytest.approx(
            expected
        )


@pytest.mark.parametrize("estimator", ["leave_one_out", "contrastive"])
def test_pairwise_estimators_are_seeded_and_exact_at_any_offset(estimator):
    loc = 1e-2 * torch.randn(3000, 4, dtype=torch.float64)
    state = torch.get_rng_state()
    values = [estimate(estimator, Normal(loc + at, 1e-2), examples=500, seed=s) for at, s in [(0, 0), (1e4, 0), (0, 1)]]
    assert values[0] == pytest.approx(values[1], rel=1e-5) and values[0] != values[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("by_forward", [False, True])
def test_the_reservoir_is_uniform_and_bounded(by_forward):
    metric = mireg.MutualInformation("contrastive", examples=400)
    for rows in torch.arange(10000.0).split(50):
        (metric if by_forward else metric.update)(Normal(rows[:, None], 1.0))
        assert sum(map(len, metric.parts)) <= 4 * 520
    kept = metric._accumulator().posteriors(400)[1][:, 0, 0]
    assert len(kept) == 400 and (kept % 50).unique().numel() > 45
    assert_close(kept.histc(4, 0, 10000), torch.full((4,), 100.0).double(), atol=30, rtol=0)


@pytest.mark.parametrize("estimator", ["marginal", "covariance", "leave_one_out"])
def test_memory_is_flat_to_a_million_examples(estimator):
    metric, sizes = mireg.MutualInformation(estimator), set()
    for _ in range(100):
        metric.update(Normal(torch.randn(10000, 2), 1.0))
        sizes.add(sum(part.untyped_storage().nbytes() for part in metric.parts))
    assert max(sizes) < 3 * min(sizes) and len(sizes) <= 2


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
    assert estimate("marginal", Normal(loc, 1.0)) == pytest.approx(3 * flat, rel=0.01)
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
