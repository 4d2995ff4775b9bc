import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats
from scipy.spatial.distance import jensenshannon

from mireg import bounds


def gaussian_mean(t, variance):
    """Section V of the paper: the true gap, and the two bounds on it."""
    limit, spread = variance / 16, t**2 + (1 - t) ** 2

    def risk(relative_variance):
        squared_error = stats.chi2(1, scale=relative_variance * variance)
        return integrate.quad(squared_error.sf, 0, limit)[0]

    each = [bounds.normal_information(weight / math.sqrt(spread)) for weight in (t, 1 - t)]
    return (
        risk(spread + 1) - (risk(2 * (1 - t) ** 2) + risk(2 * t**2)) / 2,
        bounds.mutual_information_bound([information.mutual for information in each], limit / 2),
        bounds.jensen_shannon_bound([information.jensen_shannon for information in each], limit / 2),
    )


@pytest.mark.parametrize(
    ("correlation", "expected"), [(0.1, 0.001258), (0.5, 0.036921), (-0.9, 0.214553), (0.99, 0.441368)]
)
def test_bivariate_normal(correlation, expected):
    joint, independent = (
        torch.distributions.MultivariateNormal(
            torch.zeros(2).double(), torch.tensor([[1, r], [r, 1]], dtype=torch.float64)
        )
        for r in (correlation, 0.0)
    )
    kl = torch.distributions.kl_divergence
    assert bounds.normal_information(correlation) == pytest.approx(
        (kl(joint, independent).item(), kl(independent, joint).item(), expected), abs=1e-6
    )


@pytest.mark.parametrize(
    ("t", "expected"),
    [
        (0.05, (0.025832, 0.038748, 0.033930)),
        (0.10, (0.019681, 0.034531, 0.032265)),
        (0.20, (0.010901, 0.030147, 0.029822)),
        (0.30, (0.007052, 0.027744, 0.028074)),
        (0.50, (0.004851, 0.026017, 0.026581)),
    ],
)
def test_figure_1(t, expected):
    for variance in 1, 10:
        assert [value / variance for value in gaussian_mean(t, variance)] == pytest.approx(expected, abs=1e-6)


def test_the_bounds_of_figure_1_cross():
    def lead(t):
        _, mutual, jensen_shannon = gaussian_mean(t, 1)
        return mutual - jensen_shannon

    assert optimize.brentq(lead, 0.1, 0.4, xtol=1e-4) == pytest.approx(0.237, abs=1e-3)


@given(st.lists(st.integers(1, 20), min_size=6, max_size=6))
def test_discrete_joints(counts):
    joint = torch.tensor(counts).view(2, 3).double() / sum(counts)
    p, q = joint.flatten().numpy(), (joint.sum(1, keepdim=True) * joint.sum(0)).flatten().numpy()
    js = 0 if abs(p - q).max() < 1e-12 else jensenshannon(p, q) ** 2
    expected = stats.entropy(p, q), stats.entropy(q, p), js
    assert bounds.discrete_information([counts[:3], counts[3:]]) == pytest.approx(expected, abs=1e-9)


def test_a_copy_has_infinite_lautum_information():
    assert bounds.discrete_information([[1, 0], [0, 1]])[:2] == pytest.approx((math.log(2), math.inf))


@given(x=st.floats(1e-6, 1e3), sigma=st.floats(1e-2, 1e2))
def test_the_legendre_dual_matches_known_forms(x, sigma):
    dual = bounds.inverse_legendre_dual
    assert dual(x, lambda s: (sigma * s) ** 2 / 2) == pytest.approx(sigma * math.sqrt(2 * x), rel=1e-6)
    sub_gamma = dual(x, lambda s: (sigma * s) ** 2 / (2 * (1 - 3 * s)), limit=1 / 3)
    assert sub_gamma == pytest.approx(sigma * math.sqrt(2 * x) + 3 * x, rel=1e-6)
    poisson = dual(x, lambda s: math.expm1(s) - s)
    assert special.xlog1py(1 + poisson, poisson) - poisson == pytest.approx(x, rel=1e-5)


def test_the_theorems_agree_where_they_overlap():
    a, b, psi = [0.1, 0.4], [0.3, 0.0], lambda s: 2 * s**2
    assert bounds.cumulant_bound(0, b, psi)[1] == pytest.approx(bounds.mutual_information_bound(b, 2))
    assert bounds.cumulant_bound(a, 0, psi)[0] == pytest.approx(-bounds.lautum_information_bound(a, 2))
    assert bounds.cumulant_bound(a, b, psi)[1] < bounds.auxiliary_bound(a, b, 2) == pytest.approx(4 * 0.4**0.5)
    assert bounds.cumulant_bound(0.5, 0, psi, lambda s: s**2 / 2) == pytest.approx((-1, 2))
    assert bounds.jensen_shannon_cap(1) == pytest.approx(2.3548, abs=1e-4)


def test_estimated_bounds_on_zero_one_losses():
    members, held_out = (torch.rand(20, 5000).lt(error).double() for error in (0.05, 0.3))
    result = bounds.estimate_bounds(members, held_out)
    expected = 0.25, jensenshannon([0.05, 0.95], [0.3, 0.7]) ** 2, stats.entropy([0.05, 0.95], [0.3, 0.7])
    assert result[:3] == pytest.approx(expected, rel=0.03)
    assert result.gap < min(result.jensen_shannon_bound, result.mutual_information_bound)


def test_bad_input():
    for call, message in [
        (lambda: bounds.jensen_shannon_bound([5.0], 1), "at most log 2"),
        (lambda: bounds.mutual_information_bound([-1.0], 1), "negative"),
        (lambda: bounds.mutual_information_bound([1.0], 0), "sigma"),
        (lambda: bounds.estimate_bounds([[2.0]], [[0.5]]), "Clip"),
        (lambda: bounds.normal_information(1.5), "correlation"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@given(st.floats(0, 1), st.floats(0, 1), st.integers(2, 30), st.sampled_from([1, 10]))
def test_an_estimated_bound_is_never_below_its_gap(members, held_out, bins, high):
    result = bounds.estimate_bounds(torch.rand(2, 9) * members, torch.rand(2, 7) * held_out, (0, high), bins=bins)
    assert min(result.jensen_shannon_bound, result.mutual_information_bound) >= abs(result.gap) - 1e-6


def joint_of_a_learner(learn, values, examples):
    """P(W, Z₁), by enumerating every training set of equally likely values."""
    outcomes = [(learn(data), data[0]) for data in product(range(values), repeat=examples)]
    hypotheses = sorted({w for w, _ in outcomes})
    joint = torch.zeros(len(hypotheses), values, dtype=torch.float64)
    for w, z in outcomes:
        joint[hypotheses.index(w), z] += 1 / len(outcomes)
    return joint


@pytest.mark.parametrize("learn", [sum, max, lambda data: tuple(sorted(data)), lambda data: data[0], lambda data: 0])
@pytest.mark.parametrize(("values", "examples"), [(2, 5), (6, 3), (60, 1), (100, 2)])
def test_proposition_2_and_its_steps_on_enumerated_learners(learn, values, examples):
    joint = joint_of_a_learner(learn, values, examples)
    mutual, _, jensen_shannon = bounds.discrete_information(joint)
    variation = bounds.total_variation(joint)
    assert variation == pytest.approx(2 * (joint - joint.sum(1, keepdim=True) / values).relu().sum().item(), abs=1e-9)
    assert variation <= bounds.pinsker_bound(mutual) + 1e-7
    assert jensen_shannon <= bounds.jensen_shannon_limit(variation=variation) + 1e-9
    assert bounds.jensen_shannon_limit(information=mutual) ** 2 == pytest.approx(math.log(2) ** 2 * mutual / 2)
    if bounds.jensen_shannon_is_tighter([mutual]):
        assert bounds.jensen_shannon_bound([jensen_shannon], 1) < bounds.mutual_information_bound([mutual], 1)


def test_proposition_2_starts_where_its_two_sides_meet():
    meeting = optimize.brentq(lambda nats: 4 * bounds.jensen_shannon_limit(information=nats) - nats, 1, 10)
    assert bounds.jensen_shannon_is_tighter([meeting + 1e-6]) and not bounds.jensen_shannon_is_tighter(
        [9, meeting - 1e-6]
    )
