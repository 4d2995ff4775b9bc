import math
import warnings
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import mireg
from mireg._utils.nested import tensors
from tests.support import BETA, Net, Oracle, attached, batch, kl_at, penalty


@pytest.fixture
def case():
    """A model, one output of it, the targets, and the oracle's rates."""
    model, (x, y) = attached(), batch(6)
    kl = Oracle(model)(x)[1]
    return model, model(x), y, kl


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("given_as", ["module", "partial", "keyword"])
def test_the_penalty_follows_the_reduction_and_ignored_targets(case, reduction, given_as):
    model, logits, y, kl = case
    y[1] = 7
    settings = {"reduction": reduction, "ignore_index": 7, "weight": torch.rand(3)}
    loss = {"module": nn.CrossEntropyLoss(**settings), "partial": partial(F.cross_entropy, **settings)}
    criterion = mireg.InformationPenalty(loss.get(given_as, F.cross_entropy), model, BETA)
    value = criterion(logits, y, **(settings if given_as == "keyword" else {}))
    kl = kl * (y != 7)
    charged = {"mean": kl.sum() / 5, "sum": kl.sum(), "none": kl}[reduction]
    assert_close(value, F.cross_entropy(logits, y, **settings) + BETA * charged)
    assert_close(criterion.rate, kl.sum() / 5)
    assert not criterion.rate.requires_grad and not criterion.task_loss.requires_grad


def test_soft_targets_and_a_function_that_sums(case):
    model, logits, _, kl = case
    soft = torch.rand(6, 3).softmax(1)
    criterion = penalty(model)
    assert_close(criterion(logits, soft), F.cross_entropy(logits, soft) + BETA * kl.mean())
    assert_close(criterion.task_loss, F.cross_entropy(logits, soft))
    summing = mireg.InformationPenalty(lambda z, t: (z * t).sum(), model, BETA, reduction="sum")
    assert_close(summing(logits, soft), (logits * soft).sum() + BETA * kl.sum())


def test_penalty_alone_with_a_mask_of_examples(case):
    model, logits, _, kl = case
    mask = torch.tensor([1, 0, 1, 1, 0, 0])
    assert_close(penalty(model).penalty(logits, mask=mask), BETA * kl[mask.bool()].mean())
    assert penalty(model).penalty(logits, mask=0 * mask) == 0


def test_square_root_form_and_free_nats(case):
    model, logits, _, kl = case
    value = penalty(model, 1.0, form="sqrt", dataset_size=100).penalty(logits)
    assert_close(value, math.log(100) / 10 * ((1 + kl.mean()).sqrt() - 1))
    assert_close(penalty(model, free_nats=0.5).penalty(logits), BETA * (kl.mean() - 0.5))
    floored = penalty(model, free_nats=1e3, form="sqrt", dataset_size=100).penalty(logits)
    floored.backward()
    assert floored == 0 and not model.body.weight.grad.any()


def test_beta_by_layer():
    model, x = attached(before=["body", "fc"]), batch()[0]
    logits = model(x)
    body, fc = (mireg.MutualInformation(layer=name)(logits) for name in ("body", "fc"))
    criterion = penalty(model, {"body": 0.5, "fc.bottleneck": 2.0})
    assert_close(criterion.penalty(logits), 0.5 * body + 2 * fc)
    assert criterion.beta == {"body": 0.5, "fc.bottleneck": 2.0}
    with pytest.raises(ValueError, match="exactly one entry for each"):
        penalty(model, {"fc": 1.0})


@pytest.mark.parametrize("told_by", ["mask", "target"])
def test_extra_padding_changes_neither_the_penalty_nor_the_metric_nor_the_prior(kind, prior, told_by):
    model, plain = mireg.attach(Net(), kind, prior=prior), batch(3, 4)
    padded = torch.cat([plain[0], 50 * torch.randn(3, 2, 5)], 1), F.pad(plain[1], (0, 2), value=-100)
    results = []
    for twin, (x, y) in (deepcopy(model), plain), (model, padded):
        criterion, metric = penalty(twin), mireg.MutualInformation()
        with mireg.sampling(twin, False):
            for _ in range(2):
                logits = twin(x)
                if told_by == "mask":
                    metric.update(logits, mask=y >= 0)
                    value = criterion.penalty(logits, mask=y >= 0)
                else:
                    metric.update(logits, y)
                    value = criterion(logits.view(-1, 3), y.view(-1))
        results.append((value, metric.compute(), twin.state_dict()))
    assert_close(*results)


def test_unreduced_token_losses_add_up_to_the_sum():
    model, (x, y) = attached(), batch(3, 4)
    y[0, 2:] = -100
    logits = model(x).transpose(1, 2)
    each, total = (mireg.InformationPenalty(F.cross_entropy, model)(logits, y, reduction=r) for r in ("none", "sum"))
    assert_close(each.sum(), total)
    assert not each[0, 2:].any()


def test_an_empty_batch_is_charged_nothing(kind):
    model = attached(kind)
    assert penalty(model).penalty(model(torch.empty(0, 5))) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": -1.0}, "beta must be finite and not negative"),
        ({"beta": math.nan}, "beta must be finite"),
        ({"beta": math.inf}, "beta must be finite"),
        ({"beta": {"head": 1.0}}, "'fc.bottleneck'"),
        ({"form": "cubic"}, "'linear', 'sqrt'"),
        ({"form": "sqrt"}, "dataset_size"),
        ({"free_nats": -1}, "free_nats"),
    ],
)
def test_bad_options_raise_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        mireg.InformationPenalty(nn.CrossEntropyLoss(), attached(), **options)


def test_bad_models_losses_and_masks_raise(case):
    model, logits, y, _ = case
    with pytest.raises(ValueError, match=r"mireg\.attach"):
        penalty(Net())
    with pytest.raises(TypeError, match="CrossEntropyLoss"):
        mireg.InformationPenalty(nn.CrossEntropyLoss, model)
    for shape in (5,), (6, 2):
        with pytest.raises(ValueError, match="mask has shape"):
            penalty(model)(logits, y, mask=torch.ones(shape))


def train_on_digits(kind, epochs=12, **options):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    torch.manual_seed(0)
    model = mireg.attach(nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)), kind)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, **options)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(epochs):
        for rows in torch.randperm(1400).split(64):
            optimizer.zero_grad()
            criterion(model(x[rows]), y[rows]).backward()
            optimizer.step()
    logits = model.eval()(x[1400:])
    return mireg.MutualInformation()(logits).item(), (logits.argmax(1) == y[1400:]).float().mean().item()


def test_raising_beta_lowers_the_information_and_the_default_is_safe(kind):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The bottleneck has collapsed")
        (high, accuracy), (middle, _), (low, _) = (
            train_on_digits(kind, **o) for o in ({}, {"beta": 0.02}, {"beta": 0.1})
        )
    assert high > middle > low and accuracy > 0.85


def test_collapse_is_reported_and_a_floor_prevents_it():
    with pytest.warns(UserWarning, match="collapsed.*free_nats"):
        train_on_digits("gaussian", beta=5.0)
    assert train_on_digits("gaussian", beta=5.0, free_nats=10)[1] > 0.5


@pytest.mark.parametrize("beta", [None, 1e-3, mireg.Warmup(1e-3, 5), mireg.TargetRate(3), mireg.AutoBeta()])
def test_a_step_makes_no_host_synchronization(kind, prior, beta):
    """Reading a value from a meta tensor raises."""
    model = mireg.attach(Net(), kind, prior=prior).to("meta")
    criterion, metric = penalty(model, deepcopy(beta)), mireg.MutualInformation()
    x, y = (tensor.to("meta") for tensor in batch())
    for _ in range(2):
        logits = model(x)
        criterion(logits, y).backward()
        metric.update(logits, y)
        criterion.step()
    assert model.body.weight.grad.is_meta


def test_only_a_number_can_be_assigned_to_beta():
    criterion = penalty(attached())
    criterion.beta = 0.5
    with pytest.raises(ValueError, match="Build a new"):
        criterion.beta = mireg.AutoBeta()
    assert criterion.beta == 0.5


LOSSES = {
    # The loss, whether its targets are class indices, and how many terms it has for each position.
    "cross-entropy": (nn.CrossEntropyLoss, True, 1),
    "soft cross-entropy": (nn.CrossEntropyLoss, False, 1),
    "binary cross-entropy": (nn.BCEWithLogitsLoss, False, 3),
    "squared error": (nn.MSELoss, False, 3),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("positions", [(), (5,)])
@pytest.mark.parametrize("beta", [BETA, None])
def test_torchs_own_losses_declare_their_count(name, positions, beta):
    loss, indices, terms = LOSSES[name]
    model, (x, y) = attached(prior="standard"), batch(4, *positions)
    logits = model(x).movedim(-1, 1)
    y = y if indices else torch.rand(logits.shape).softmax(1)
    criteria = {each: mireg.InformationPenalty(loss(reduction=each), model, beta) for each in ("mean", "sum", "none")}
    mean, summed, each = (criterion(logits, y) for criterion in criteria.values())
    assert_close((each.mean(), each.sum()), (mean, summed))
    for criterion in criteria.values():
        assert_close(criterion.task_loss, loss()(logits, y))
    assert_close(mean - loss()(logits, y), criteria["mean"].beta * kl_at(model, x).mean() / terms, rtol=1e-3, atol=1e-6)


def test_the_penalty_alone_is_a_mean_over_predictions_or_over_a_given_count():
    model, x = attached(prior="standard"), batch(4, 5)[0]
    assert_close(penalty(model).penalty(model(x)), BETA * kl_at(model, x).mean())
    assert_close(penalty(model).penalty(model(x), count=7), BETA * kl_at(model, x).sum() / 7)


@pytest.mark.parametrize("task", ["pixels", "regression", "own loss"])
def test_collapse_is_reported_for_any_output(task):
    model = mireg.attach(nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 2, 1)), latent_features=2, prior="standard")
    criterion = mireg.InformationPenalty(nn.MSELoss() if task == "regression" else nn.CrossEntropyLoss(), model, 20.0)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with pytest.warns(UserWarning, match="collapsed"):
        for x in torch.randn(300, 4, 1, 3, 3):
            y, logits = x.expand(-1, 2, -1, -1) if task == "regression" else (x[:, 0] > 0).long(), model(x)
            loss = (
                F.cross_entropy(logits, y) + criterion.penalty(logits) if task == "own loss" else criterion(logits, y)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def test_attributes_pass_through_to_the_wrapped_loss(case):
    model, logits, y, _ = case
    criterion = penalty(model)
    assert criterion.ignore_index == -100 and not hasattr(criterion, "activation")
    criterion.reduction = "none"
    assert criterion.criterion.reduction == "none" and criterion(logits, y).shape == (6,)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("estimator", ["kl", "marginal", "covariance"])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, partial(mireg.NoisyLabelLoss, 3)])
def test_a_step_on_tokens_copies_nothing_between_the_host_and_the_device(reduction, estimator, loss):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            devices = {each.device for each in tensors([args, result]) if each.ndim}
            assert len(devices) < 2, func
            return result

    model = mireg.attach(Net(), deep=True).to("meta")
    criterion = mireg.InformationPenalty(loss(reduction=reduction), model, BETA)
    metrics = mireg.MutualInformation(estimator, layer="fc"), mireg.LabelInformation(3)
    x, y = (tensor.to("meta") for tensor in batch(4, 5))
    for context in nullcontext, Copies, Copies:
        with context():
            logits = model(x)
            criterion(logits.view(-1, 3), y.view(-1)).sum().backward()
            criterion(model(x)[:, :-1].transpose(1, 2), y[:, 1:]).sum().backward()
            for metric in metrics:
                metric.update(model(x), y)
