import math

import pytest
import timm
import torch
from scipy import stats
from torch import nn

import mireg
from mireg.metrics.intervals import Estimate, Mean
from tests.channels import FixedNoise, correlated
from tests.support import Net, attached, batch


def holds(bracket, truth):
    return 0 <= bracket.lower.value <= truth <= bracket.upper.value


def measured(posterior, x=None, **options):
    model = nn.Sequential(FixedNoise(posterior.loc.shape[1], posterior.scale[0, 0].item()))
    return mireg.measure(model, (posterior.loc if x is None else x).float().split(300), **options)


def test_the_bracket_holds_the_truth_and_counts_active_units():
    posterior = correlated(4, 2.0, 4000)
    model = nn.Sequential(FixedNoise(6, posterior.scale[0, 0].item()))
    state = torch.get_rng_state()
    report = mireg.measure(model, nn.functional.pad(posterior.loc, (0, 2)).split(300), examples=2000)
    assert holds(report, 2.0) and report.upper.value - report.lower.value < 0.15
    assert "4 of 6 units active" in str(report) and "the tightest" in str(report)
    assert model.training and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("units", "nats", "examples"), [(2, 0.05, 1000), (512, 20, 100), (2, 1, 100)])
def test_the_bracket_holds_in_nine_runs_of_ten(units, nats, examples):
    assert sum(holds(measured(correlated(units, nats, examples), seed=seed), nats) for seed in range(20)) >= 18


def test_more_confidence_widens_the_bracket():
    posterior = correlated(2, 1.0, 500)
    narrow, wide = (measured(posterior, confidence=confidence) for confidence in (0.6, 0.999))
    assert wide.lower.value < narrow.lower.value < narrow.upper.value < wide.upper.value
    with pytest.raises(ValueError, match="confidence"):
        measured(posterior, confidence=95)


@pytest.mark.parametrize("degrees", [7, 99])
def test_a_limit_is_students(degrees):
    mean = Mean(Estimate(0.0, 1.0), math.inf, degrees)
    assert -mean.lower_limit(0.005).value == pytest.approx(stats.t.ppf(0.995, degrees), rel=0.005)


def test_the_errors_match_the_spread_between_data_sets():
    model = nn.Sequential(FixedNoise(3, 1.0))
    reports = [mireg.measure(model, [torch.randn(300, 3)], seed=seed).layers["0"] for seed in range(40)]
    for name in reports[0].estimates:
        values, errors = torch.tensor([report.estimates[name] for report in reports]).T
        assert 0.6 < errors.mean() / values.std() < 1.5


def plain_noise(units, noise):
    layer = mireg.GaussianBottleneck(units, initial_noise=noise)
    nn.init.zeros_(layer.noise.up)
    return nn.Sequential(layer)


@pytest.mark.parametrize("batch_size", [1, 100])
def test_a_new_prior_on_sorted_data(batch_size):
    """Five scales that are told apart."""
    x = torch.logspace(0, 4, 5).repeat_interleave(100)[:, None].expand(-1, 8)
    report = mireg.measure(plain_noise(8, 0.1), x.split(batch_size))
    assert holds(report, math.log(5)) and report.upper.value < 1.7 and report.rate.value > math.log(5)
    assert "these 5 distinct examples" in report.population


def test_all_zero_rows():
    report = mireg.measure(plain_noise(4, 0.5), [torch.tensor([[0.0] * 4, [1.0] * 4]).repeat(250, 1)])
    assert holds(report, math.log(2)) and report.upper.value < 0.8


@pytest.mark.parametrize(
    "rows", [torch.arange(1000).repeat(2), torch.randint(1000, (1000,), generator=torch.Generator().manual_seed(0))]
)
def test_repeated_examples_are_noticed_and_do_not_tighten_the_bound(rows):
    posterior = correlated(16, 50.0, 1000)
    report = measured(posterior, posterior.loc[rows])
    assert holds(report, 50.0) and report.distinct == len(rows.unique()) and "repeats" in str(report)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_prediction_keeps_only_the_directions_that_the_head_reads(ending, by_hand):
    """Three logits have two differences, and each passes log(2) / 2 of the code's 16 × log(2) / 2 nats."""
    head = nn.Linear(16, 3)
    model = (
        nn.Sequential(FixedNoise(16, 1.0), head, ending)
        if by_hand
        else mireg.attach(nn.Sequential(head, ending), FixedNoise, std=1.0)
    )
    x = torch.randn(4000, 16)
    y = nn.functional.linear(x, head.weight, head.bias).argmax(1)
    report = mireg.measure(model, list(zip(x.split(500), y.split(500), strict=True)))
    assert holds(report, 8 * math.log(2)) and holds(report.prediction, math.log(2))
    assert report.prediction.upper.value < 1.15 * report.prediction.lower.value
    assert 0.1 < report.label.value < report.prediction.lower.value
    assert report.label_entropy == pytest.approx(stats.entropy(y.bincount()))
    with mireg.sampling(model):
        assert report.accuracy == pytest.approx((model(x).argmax(1) == y).float().mean().item(), abs=0.03)


def test_a_head_that_is_not_linear_is_bounded_by_the_code_and_the_label():
    model = nn.Sequential(FixedNoise(2, 1.0), nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3))
    report = mireg.measure(model, [(torch.randn(500, 2), torch.randint(3, (500,)))])
    assert report.prediction == (report.label, report.upper)


def test_layers_in_series_are_as_narrow_as_the_narrowest(kind):
    report = mireg.measure(attached(kind, before=["body", "fc"]), [batch(50), batch(30)])
    assert report.upper == min(layer.upper for layer in report.layers.values()) and report.examples == 80
    assert report.rate.value == pytest.approx(sum(layer.estimates["kl"].value for layer in report.layers.values()))


def test_parallel_layers_add_up_and_a_bypassed_layer_bounds_nothing():
    class Branches(Net):
        def forward(self, x):
            return self.body(x)[:, :3] + self.fc(torch.cat([x, x[:, :1]], 1))

    both = mireg.measure(mireg.attach(Branches(), before=["body", "fc"]), [batch(50)])
    assert both.upper.value == sum(layer.upper.value for layer in both.layers.values())
    one = mireg.measure(mireg.attach(Branches(), before="body"), [batch(50)])
    assert one.upper.value < math.inf == one.prediction.upper.value


def test_a_layer_that_was_never_trained_says_so(kind):
    assert "mireg.probe" in str(mireg.measure(mireg.attach(Net(), kind), [batch(50)]))
    assert "mireg.probe" not in str(mireg.measure(attached(kind), [batch(50)]))


def test_feature_maps_of_varying_size_get_the_moment_bounds_and_a_note():
    model = mireg.attach(timm.create_model("test_resnet"), after="layer1")
    report = mireg.measure(model, [torch.randn(10, 3, size, size) for size in (32, 48)])
    (layer,) = report.layers.values()
    assert set(layer.estimates) == {"kl", "marginal", "covariance"} and "varying size" in str(report)


def test_padding_is_left_out():
    model, (x, y) = attached(), batch(40, 3)
    padded = torch.cat([x, 9 * torch.randn(40, 2, 5)], 1), nn.functional.pad(y, (0, 2), value=-100)
    plain, ours = (mireg.measure(model, [each]) for each in ((x, y), padded))
    assert ours.rate == pytest.approx(plain.rate) and ours.label_entropy == plain.label_entropy


def test_an_empty_loader_raises():
    with pytest.raises(ValueError, match="no batch"):
        mireg.measure(attached(), [])
