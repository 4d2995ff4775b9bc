"""Every estimator behaves as a torchmetrics metric should."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.wrappers import BootStrapper, Running

import mireg
from mireg.metrics.information import ESTIMATORS
from tests.channels import FixedNoise
from tests.support import FAMILIES, Oracle, attached, batch

pytestmark = pytest.mark.filterwarnings("ignore:The contrastive bound is at its ceiling")


@pytest.fixture(params=[*ESTIMATORS, "jensen_shannon"])
def build(request):
    if request.param == "jensen_shannon":
        return mireg.JensenShannonInformation
    return lambda **options: mireg.MutualInformation(request.param, **options)


@pytest.fixture
def stream():
    model = attached().eval()
    with torch.no_grad():
        return [(model(x), y) for x, y in map(batch, (60, 1, 0, 40))]


def fed(metric, stream):
    for logits, y in stream:
        metric.update(logits, y)
    return metric


def test_forward_reset_clone_pickle_and_units(build, stream):
    metric = fed(build(), stream)
    expected, by_forward = metric.compute(), build()
    for logits, y in stream:
        by_forward(logits, y)
    for other in by_forward, metric.clone(), pickle.loads(pickle.dumps(metric)):
        assert_close(other.compute(), expected)
    metric.reset()
    assert_close(fed(metric, stream).compute(), expected)
    assert_close(fed(build(unit="bits"), stream).compute() * math.log(2), expected)
    assert metric.plot()[1].lines


def test_a_cast_of_the_parent_leaves_the_state_alone(build, stream):
    metric = fed(build(), stream[:1])
    nn.Sequential(metric).to(torch.bfloat16)
    assert_close(fed(metric, stream[1:]).compute(), fed(build(), stream).compute())


def test_in_a_collection_beside_accuracy(build, stream):
    together = MetricCollection({"a": MulticlassAccuracy(3), "b": build(), "c": build(unit="bits")})
    values = fed(together, stream[:2] + stream[3:]).compute()
    assert_close(values["b"], fed(build(), stream).compute())
    assert_close(values["c"] * math.log(2), values["b"])


def test_the_kl_is_the_mean_over_examples_not_batches(kind):
    model, x, metric = attached(kind).eval(), batch(10)[0], mireg.MutualInformation()
    for rows in x.split([1, 9]):
        metric.update(model(rows))
    assert_close(metric.compute(), Oracle(model)(x)[1].mean())


def test_two_layers_that_agree_at_first_stay_apart():
    model = mireg.track(nn.Sequential(*(mireg.GaussianBottleneck(5, prior="standard") for _ in range(2)))).eval()
    model[1].load_state_dict(model[0].state_dict())
    collection = MetricCollection({name: mireg.MutualInformation(layer=name) for name in "01"})
    collection.update(model(batch()[0]))
    nn.init.constant_(model[1].noise.bias, -1)
    collection.update(model(batch()[0]))
    assert len({value.item() for value in collection.compute().values()}) == 2


def test_several_layers_need_a_name():
    logits = attached(before=["body", "fc"])(batch()[0])
    with pytest.raises(ValueError, match="`layer=`"):
        mireg.MutualInformation("marginal").update(logits)
    assert mireg.MutualInformation("marginal", layer="fc")(logits) > 0
    with pytest.raises(ValueError, match=r"'body\.bottleneck', 'fc\.bottleneck'"):
        mireg.MutualInformation(layer="head").update(logits)
    with pytest.raises(ValueError, match="'kl', 'marginal'"):
        mireg.MutualInformation("mine")


def test_label_information_is_the_entropy_less_the_sampled_loss():
    model, (x, y), metric = attached().eval(), batch(50), mireg.LabelInformation(3)
    with pytest.raises(ValueError, match=r"mireg\.sampling"):
        metric.update(model(x), y)
    y[0] = -100
    with mireg.sampling(model):
        metric.update(logits := model(x), y)
    entropy = torch.distributions.Categorical(y[1:].bincount()).entropy()
    assert_close(metric.compute(), entropy - F.cross_entropy(logits, y))


@pytest.mark.parametrize("by_forward", [False, True])
def test_a_running_window(build, stream, by_forward):
    running = Running(build(), window=1)
    for logits, y in stream[0], stream[3]:
        (running if by_forward else running.update)(logits, y)
    assert_close(running.compute(), fed(build(), stream[3:]).compute())


def test_compute_on_cpu(build, stream):
    assert_close(fed(build(compute_on_cpu=True), stream).compute(), fed(build(), stream).compute())


def test_a_bootstrap_is_refused_and_the_remedy_works(stream):
    logits, y = stream[0]
    with pytest.raises(RuntimeError, match="MeanMetric"):
        BootStrapper(mireg.MutualInformation()).update(logits, y)
    bootstrap = BootStrapper(MeanMetric(), num_bootstraps=50)
    bootstrap.update(mireg.rate(logits))
    assert_close(bootstrap.compute()["mean"], mireg.rate(logits).mean(), rtol=0.05, atol=0)


def test_the_training_metric_is_an_upper_bound_on_batches_that_are_sorted_by_class():
    """Eight far points pass log 8 nats, and a prior that follows the batches would hide most of them."""
    layer, metric = mireg.GaussianBottleneck(3, initial_noise=0.15), mireg.MutualInformation()
    nn.init.zeros_(layer.noise.up)
    rates = []
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    for point in corners.repeat_interleave(150, 0):
        metric.update(code := layer(point.expand(2, 3)))
        rates.append(mireg.rate(code).mean())
    assert torch.stack(rates).mean() < math.log(8) < metric.compute()


def test_the_training_metric_is_the_mean_rate_on_shuffled_batches(kind):
    model, metric = attached(kind), mireg.MutualInformation()
    outputs = [model(batch(8)[0]) for _ in range(3)]
    for output in outputs:
        metric(output)
    assert_close(metric.compute(), torch.cat([mireg.rate(output) for output in outputs]).mean().detach())


@pytest.mark.parametrize("shape", [(), (4,)])
def test_label_information_at_a_layer_is_about_that_layer(shape):
    """The first layer passes one unit of ±1 under unit noise, which has 0.337 nats. The second passes almost none."""
    torch.manual_seed(0)
    model = mireg.track(nn.Sequential(FixedNoise(3, math.sqrt(math.prod(shape))), FixedNoise(3, 30.0), nn.Linear(3, 2)))
    metrics = MetricCollection({name: mireg.LabelInformation(2, layer=name) for name in "01"})
    for y in torch.randint(2, (8, 500)):
        x = F.pad(2.0 * y[:, None] - 1, (0, 2)).view(500, *[1] * len(shape), 3).expand(500, *shape, 3)
        metrics.update(model(x), y)
    first, second = metrics.compute().values()
    assert 0.3 < first < 0.36 and second < 0.01


def test_the_metric_finds_what_one_prior_would_charge_sorted_batches(kind):
    layer, metric = FAMILIES[kind](4), mireg.MutualInformation()
    x = torch.cat([centre + 0.1 * torch.randn(400, 4) for centre in 4 * torch.randn(4, 4)])
    mireg.rate(layer(x[:8]))
    for rows in x.split(8):
        metric.update(code := layer(rows))
        mireg.rate(code)
    best = mireg.measure(nn.Sequential(layer), [x]).layers["0"].per_unit.sum()
    assert_close(metric.compute(), best, rtol=0.01, atol=0)
