"""Everything public, on a device other than the CPU: whole, split over both, and as the default device."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mireg
from mireg import bounds
from mireg.layers import draws
from tests.support import LaplaceBottleneck, Net, attached, batch, gradients, penalty

ESTIMATORS = "kl", "marginal", "covariance", "leave_one_out", "contrastive"


class Spread(Net):
    """Moves its features to wherever its head is."""

    def forward(self, x):
        return self.fc(self.body(x).tanh().to(self.fc.weight.device))


class Setup:
    def __init__(self, layout, device):
        self.first = torch.device("cpu") if layout == "head alone" else device
        self.last = torch.device("cpu") if layout == "body alone" else device

    def model(self, kind="gaussian", **options):
        model = Spread()
        model.body.to(self.first)
        model.fc.to(self.last)
        return mireg.attach(model, kind, **options) if kind else model

    def batch(self, size=32, *positions):
        x, y = batch(size, *positions)
        return x.to(self.first), y.to(self.last)


@pytest.fixture(params=["whole", "head alone", "body alone", "default"])
def on(request, device):
    with device if request.param == "default" else nullcontext():
        yield Setup(request.param, device)


@pytest.mark.parametrize("sampled", [True, False])
def test_rates_and_gradients_are_those_of_the_cpu(device, kind, prior, sampled, monkeypatch):
    """Both get the CPU's noise."""
    for name, draw in {"normal": torch.randn, "uniform": torch.rand}.items():
        monkeypatch.setattr(draws, name, lambda like, draw=draw: draw(like.shape).to(like.device))
    model, (x, y) = attached(kind, prior=prior, before=["body", "fc"]), batch(8)
    results = []
    for where in torch.device("cpu"), device:
        moved = deepcopy(model).to(where)
        torch.manual_seed(0)
        with mireg.sampling(moved, sampled):
            loss = penalty(moved)(moved(x.to(where)), y.to(where))
        loss.backward()
        results.append([loss.detach().cpu(), *(each.cpu() for each in gradients(moved).values())])
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_wrong_labels(on):
    model, (x, y) = on.model(), on.batch(200)
    criterion = mireg.InformationPenalty(mireg.NoisyLabelLoss(3), model, mireg.AutoBeta())
    criterion(model(x), y).backward()
    criterion.step(0.1)
    with torch.no_grad():
        y = (4 * model.eval()(x) + torch.randn(200, 3, device=on.last)).argmax(1)
    assert mireg.label_errors(model, [(x, y)], criterion, progress=False).probability.is_cpu
    assert (
        mireg.calibrate(model, [(x, y)]) < 1 and mireg.LabelInformation(3, layer="fc")(model.train()(x), y).isfinite()
    )


@pytest.mark.parametrize("beta", [None, 0.1, mireg.Warmup(0.1, 4), mireg.TargetRate(1.0), mireg.AutoBeta()])
def test_training_with_each_schedule(on, kind, beta):
    model, (x, y) = on.model(kind, before=["body", "fc"]), on.batch()
    criterion = penalty(model, deepcopy(beta))
    for _ in range(3):
        loss = criterion(model(x), y)
        loss.backward()
        criterion.step(2.0)
    criterion.load_state_dict(criterion.state_dict())
    assert loss.device == on.last and loss > criterion.task_loss and criterion.beta > 0


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_padding_and_picked_rows(on, reduction):
    model, (x, y) = on.model(before=["body", "fc"]), on.batch(4, 6)
    y = y.where(y > 0, -100)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(reduction=reduction), model, mireg.AutoBeta())
    loss = criterion(model(x)[:3, :-1].reshape(-1, 3), y[:3, 1:].reshape(-1))
    loss.sum().backward()
    assert loss.isfinite().all() and criterion.rate > 0
    logits = model(x)
    assert criterion(logits.view(-1, 3), y.view(-1)).isfinite().all()
    assert mireg.rate(logits, mask=y >= 0).sum() < mireg.rate(logits).sum()


def test_large_batches(on, kind):
    model, (x, y) = on.model(kind), on.batch(8192)
    penalty(model)(model(x), y).backward()
    assert model.body.weight.grad.isfinite().all()


def test_a_users_layer(on):
    model, (x, y) = on.model(LaplaceBottleneck), on.batch()
    penalty(model, None)(model(x), y).backward()
    assert mireg.measure(model, [(x, y)]).upper.value > 0


@pytest.mark.filterwarnings("ignore:The contrastive bound")
@pytest.mark.parametrize("compute_on_cpu", [False, True])
def test_metrics_need_no_moving(on, compute_on_cpu):
    model, (x, y) = on.model(), on.batch()
    options = {"compute_on_cpu": compute_on_cpu}
    metrics = [mireg.MutualInformation(estimator, **options) for estimator in ESTIMATORS]
    for metric in *metrics, mireg.JensenShannonInformation(**options), mireg.LabelInformation(3, **options):
        assert metric(model(x), y).isfinite()
        metric.update(model(x), y)
        assert metric.compute().isfinite()
        metric.reset()
        assert metric.to(on.last)(model(x), y).isfinite()


def test_the_kl_metric_of_a_split_model_is_the_mean_rate(on):
    logits = on.model(before=["body", "fc"])(on.batch()[0])
    assert_close(mireg.MutualInformation()(logits).item(), mireg.rate(logits).mean().item(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("options", [{}, {"latent_features": 2}, {"before": ["body", "fc"]}])
def test_measuring_and_predicting(on, kind, options):
    model, (x, y) = on.model(kind, **options), on.batch(400)
    penalty(model)(model(x), y)
    report = mireg.measure(model, [(x.cpu(), y.cpu())])
    assert 0 <= report.prediction.lower.value <= report.upper.value
    assert_close(mireg.predict(model, x).probs.sum(1).cpu(), torch.ones(400, device="cpu"))
    assert bounds.generalization_gap(model, [(x, y)], [(x, y)], samples=2) < 0.2
    assert mireg.plot.chain(report).patches and mireg.plot.information_per_unit(report).patches


@pytest.mark.parametrize("site", [{}, {"after": "body"}])
def test_probing(on, site):
    curve = mireg.probe(on.model(None), [on.batch(64)], prices=[0.001, 0.3], steps=20, progress=False, **site)
    assert curve.information[0] > curve.information[1]
    assert mireg.plot.curve(curve).lines


def test_loading_and_detaching(on, kind):
    model, (x, _) = on.model(kind, latent_features=2).eval(), on.batch()
    loaded = mireg.load(on.model(None), model.state_dict()).eval()
    assert_close(loaded(x).cpu(), model(x).cpu())
    if kind == "gaussian":
        assert_close(mireg.detach(loaded)(x).cpu(), model(x).cpu())


def test_fitting_an_rbm(on):
    layer = mireg.BernoulliRBMBottleneck(6, 3).to(on.last)
    errors = layer.fit(torch.eye(6, device="cpu").repeat(20, 1), epochs=5, batch_size=10, progress=False)
    assert errors[-1] < errors[0]


def test_bounds_take_tensors_from_the_device(on):
    losses = torch.rand(2, 100).to(on.last)
    assert bounds.estimate_bounds(*losses, (0, 1)) == bounds.estimate_bounds(*losses.cpu(), (0, 1))
    assert bounds.discrete_information(losses).mutual > 0
    assert bounds.tightest_fit(*losses) == bounds.tightest_fit(*losses.cpu())


def test_collectives_get_tensors_on_the_models_device(device, monkeypatch):
    sent = []
    model = mireg.attach(Net())
    criterion = penalty(model, mireg.AutoBeta())
    model.to(device)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda *_: 1)
    monkeypatch.setattr(dist, "get_rank", lambda *_: 0)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, *_: sent.append(tensor.device))
    criterion.step(1.0)
    x, y = (each.to(device) for each in batch())
    criterion(model(x), y)
    criterion.step(F.cross_entropy(model(x), y))
    assert len(sent) >= 3 and set(sent) == {device}


def test_the_trainer_can_be_built(device, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from mireg.adapters.transformers import InformationTrainer

    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9, intermediate_size=4)
    model = mireg.attach(transformers.BertForSequenceClassification(config))
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    monkeypatch.setattr(transformers.TrainingArguments, "device", device)
    trainer = InformationTrainer(model, args, beta=mireg.AutoBeta())
    ids = torch.ones(2, 3, dtype=torch.long).to(device)
    assert trainer.compute_loss(trainer.model.train(), {"input_ids": ids, "labels": ids[:, 0]}).device == device
