import json
import math

import pytest
import timm
import torch
from scipy import stats
from torch import nn

import mireg
from mireg.metrics.intervals import Bracket, Estimate, Mean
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
    assert "4 of 6 units active" in report.details() and "the tightest" in report.details()
    assert str(report).startswith("The penalty charges") and "leave_one_out" not in str(report)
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
    assert set(layer.estimates) == {"kl", "marginal", "covariance"} and "varying size" in report.details()


def test_padding_is_left_out():
    model, (x, y) = attached(), batch(40, 3)
    padded = torch.cat([x, 9 * torch.randn(40, 2, 5)], 1), nn.functional.pad(y, (0, 2), value=-100)
    plain, ours = (mireg.measure(model, [each]) for each in ((x, y), padded))
    assert ours.rate == pytest.approx(plain.rate) and ours.label_entropy == plain.label_entropy


def test_an_empty_loader_raises():
    with pytest.raises(ValueError, match="no batch"):
        mireg.measure(attached(), [])


@pytest.mark.parametrize("cut_off", ["no_grad", "detach", "nothing"])
def test_a_path_around_the_layer_is_found_without_gradients(cut_off):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.adapter, self.fc = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)

        def forward(self, x):
            with torch.set_grad_enabled(cut_off != "no_grad" and torch.is_grad_enabled()):
                features = self.backbone(x)
            return self.fc(self.adapter(features) + (features.detach() if cut_off == "detach" else features))

    report = mireg.measure(mireg.attach(Adapted(), before="adapter", initial_noise=30.0), [batch(100)])
    assert report.prediction.upper.value == math.inf and "A path goes around" in str(report)
    assert "prediction_upper" not in report.to_dict()


def test_crossed_ends_stay_crossed_and_the_report_says_so():
    crossed = Bracket.between(Estimate(2.04, 0.1), Estimate(0.55, 0.1))
    assert (crossed.lower.value, crossed.upper.value) == (2.04, 0.55) and "unknown" in str(crossed)

    class Sly(nn.Sequential):
        """It goes around the layer only in a large batch."""

        def forward(self, x):
            return self[0](0 * x) + (20 * x if len(x) > 50 else 0)

    x = torch.randn(400, 3)
    report = mireg.measure(Sly(FixedNoise(3, 1.0)), [(x, x.argmax(1))])
    assert report.prediction.is_crossed and "an assumption has failed" in " ".join(str(report).split())


@pytest.mark.parametrize(("views", "apart"), [(2, 0.001), (5, 0.3)])
@pytest.mark.parametrize("told", [False, True])
def test_near_copies_do_not_tighten_the_bound(views, apart, told):
    torch.manual_seed(0)
    x = (torch.randn(400, 1, 16) * math.sqrt(1 - apart**2) + apart * torch.randn(400, views, 16)).flatten(0, 1)
    groups = [f"image {at // views}" for at in range(len(x))] if told else None
    report = mireg.measure(nn.Sequential(FixedNoise(16, 0.2)), x.split(300), groups=groups)
    assert holds(report, 8 * math.log(26))
    assert ("400 independent groups" if told else "near-copies") in " ".join(str(report).split())


@pytest.mark.parametrize("units", [1, 2, 16, 200])
def test_independent_examples_are_not_taken_for_near_copies(units):
    torch.manual_seed(0)
    x = torch.randn(600, units) + 10 * torch.randn(6, units).repeat(100, 1)
    assert not mireg.measure(nn.Sequential(FixedNoise(units, 0.5)), [x]).notes


@pytest.mark.parametrize("ids", [49, 51])
def test_groups_need_one_id_for_each_example(ids):
    with pytest.raises(ValueError, match="one id for each"):
        mireg.measure(attached(), [batch(50)], groups=torch.arange(ids))


def test_the_label_bound_leaves_out_what_a_position_tells():
    class Positional(nn.Sequential):
        def forward(self, x):
            return self[0](x) + 9 * torch.eye(4)

    model = mireg.attach(Positional(nn.Linear(2, 4)))
    x, y = torch.randn(300, 4, 2), torch.arange(4).expand(300, 4)
    report = mireg.measure(model, [(x, y)])
    assert report.accuracy == 1 and report.label.value == 0
    assert mireg.LabelInformation(4)(model(x).view(-1, 4), y.flatten()) <= 0


def test_the_label_needs_a_task_under_a_loss_that_declares_none():
    model, x, y = mireg.attach(nn.Linear(2, 3)), torch.randn(100, 2), torch.randint(3, (100,))
    expected = mireg.measure(model, [(x, y)]).accuracy
    mireg.InformationPenalty(lambda logits, y: logits.sum(), model)
    report = mireg.measure(model, [(x, y)])
    assert report.label is None and "`task=`" in str(report)
    assert mireg.measure(model, [(x, y)], task="multiclass").accuracy == expected


def test_the_reference_prior_is_not_fitted_to_the_examples_that_it_scores():
    model, truth = nn.Sequential(FixedNoise(2048, 0.5)), 1024 * math.log(5)
    estimate = mireg.measure(model, [torch.randn(100, 2048)]).layers["0"].estimates["leave_one_out"]
    assert estimate.value > truth


def test_the_mixture_prior_is_the_tightest_on_curved_codes_above_log_n():
    torch.manual_seed(0)
    centres, spans = 30 * torch.randn(20, 24), torch.randn(20, 4, 24)
    which = torch.randint(20, (3000,))
    x = centres[which] + (torch.randn(3000, 1, 4) @ spans[which]).squeeze(1)
    layer = mireg.measure(nn.Sequential(FixedNoise(24, 0.1)), x.split(500)).layers["0"]
    truth = math.log(20) + (torch.eye(4) + spans @ spans.mT / 0.01).logdet().mean().item() / 2
    assert layer.tightest == "mixture" and truth < layer.upper.value < 0.7 * layer.estimates["covariance"].value


def test_the_prediction_is_bracketed_behind_other_noise():
    """Two unit noises in series leave each of two directions log(1 + 9 / 2) / 2 nats."""
    model = nn.Sequential(FixedNoise(8, 1.0), FixedNoise(8, 1.0), nn.Linear(8, 3))
    report = mireg.measure(model, (3 * torch.randn(3000, 8)).split(500))
    assert (
        holds(report.prediction, math.log(5.5)) and report.prediction.upper.value < 1.25 * report.prediction.lower.value
    )


def test_tf32_settings_crash_nothing(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert "mixture" in measured(correlated(16, 30.0, 600)).layers["0"].estimates


def test_a_report_gives_plain_numbers():
    report = mireg.measure(attached(), [batch(50)])
    numbers = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert numbers["upper"] == float(report.upper) and numbers["fc.bottleneck/kl"] == numbers["rate"]
