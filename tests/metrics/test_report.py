import pytest
import timm
import torch
from torch import nn
from torch.distributions import Normal

import mireg
from benchmarks.estimators.channels import linear_gaussian
from tests.support import attached, batch


class FixedNoise(mireg.StochasticBottleneck):
    def __init__(self, width, std):
        super().__init__(width)
        self.std = std

    def posterior(self, x):
        return Normal(x, self.std)

    def prior(self):
        return Normal(0.0, 3.0)


def test_the_bracket_holds_the_truth_and_counts_active_units():
    truth, draw = linear_gaussian(4, 2.0)
    x, posterior = draw(4000)
    model = nn.Sequential(FixedNoise(6, posterior.scale[0, 0].item()))
    state = torch.get_rng_state()
    report = mireg.measure(model, nn.functional.pad(x, (0, 2)).split(300), examples=2000)
    assert report.lower.value - 3 * report.lower.error < truth < report.upper.value + 3 * report.upper.error
    assert report.upper.value - report.lower.value < 0.15
    assert "4 of 6 units active" in str(report) and "the tightest" in str(report)
    assert model.training and torch.equal(state, torch.get_rng_state())


def test_the_errors_match_the_spread_between_data_sets():
    model = nn.Sequential(FixedNoise(3, 1.0))
    reports = [mireg.measure(model, [torch.randn(300, 3)], seed=seed).layers["0"] for seed in range(40)]
    for name in reports[0].estimates:
        values, errors = torch.tensor([report.estimates[name] for report in reports]).T
        assert 0.6 < errors.mean() / values.std() < 1.5


def test_several_layers_add_their_upper_bounds(kind):
    report = mireg.measure(attached(kind, before=["body", "fc"]), [batch(50), batch(30)])
    body, fc = report.layers.values()
    assert report.upper.value == body.upper.value + fc.upper.value and report.lower == body.lower
    assert report.examples == 80


def test_feature_maps_of_varying_size_get_the_moment_bounds_and_a_note():
    model = mireg.attach(timm.create_model("test_resnet"), after="layer1")
    report = mireg.measure(model, [torch.randn(10, 3, size, size) for size in (32, 48)])
    (layer,) = report.layers.values()
    assert set(layer.estimates) == {"kl", "marginal"} and "varying size" in str(report)


def test_an_empty_loader_raises():
    with pytest.raises(ValueError, match="no batch"):
        mireg.measure(attached(), [])
