import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from torch import nn

from mireg import bounds
from tests.channels import FixedNoise


def test_scale_and_constants():
    assert bounds.leading_scale(4, 100) == pytest.approx(0.2 * math.log(100))
    # With 14 / δ = e⁴ and 4πeS = e, the logarithms are whole numbers.
    constants = bounds.theorem_constants(
        14 / math.e**4, classes=10, units=6, second_moment=0.25 / math.pi, rarest=math.e**-3
    )
    assert constants == pytest.approx((3 * 2**0.5, 3, 6 * 10**0.5 * 3, math.e**2))


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(-5, 5)), min_size=1, max_size=7))
def test_the_tightest_fit_solves_its_linear_program(points):
    roots, gaps = torch.tensor(points).double().T
    fit = bounds.tightest_fit(roots**2, gaps)
    rows = torch.stack([roots, torch.ones_like(roots)], 1)
    best = optimize.linprog(rows.mean(0), -rows, -gaps, bounds=[(0, None), (None, None)])
    assert fit.slack == pytest.approx(best.fun - gaps.mean().item(), abs=1e-7)
    assert fit.a >= 0 and (fit.a * roots + fit.b >= gaps - 1e-9).all()


def two_points(slope):
    """x = ±1 is the label, and u = x + ε. The induced decoder is sigmoid(2u), and ours is sigmoid(slope · u)."""
    head = nn.Linear(1, 1, bias=False)
    nn.init.constant_(head.weight, slope)
    y = torch.arange(1000) % 2
    risk = integrate.quad(lambda u: stats.norm.pdf(u, 1) * F.softplus(torch.tensor(-slope * u)).item(), -9, 11)[0]
    return nn.Sequential(FixedNoise(1, 1.0), head), [(2.0 * y[:, None] - 1, y)], risk


def test_risk_and_gap_match_quadrature():
    model, loader, expected = two_points(2.0)
    assert bounds.risk(model, loader, samples=200) == pytest.approx(expected, abs=0.005)
    flipped = [(x, 1 - y) for x, y in loader]  # softplus(z) − softplus(−z) = z, whose mean is 2.
    assert bounds.generalization_gap(model, loader, flipped, samples=200) == pytest.approx(2, abs=0.02)


def test_decoder_efficiency_is_zero_for_the_induced_decoder_alone():
    induced, loader, best = two_points(2.0)
    assert bounds.decoder_efficiency(induced, loader, samples=16) < 0.01
    poor, _, worse = two_points(-0.5)
    assert bounds.decoder_efficiency(poor, loader, samples=16) == pytest.approx((worse - best) ** 2, rel=0.1)
