from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close

import mireg
from tests.support import Net, attached


def sampled(model, x, temperature):
    with torch.no_grad():
        return Categorical(logits=model.eval()(x) / temperature).sample()


@pytest.mark.parametrize("options", [{}, {"latent_features": 4}, {"deep": True}])
def test_the_temperature_is_the_best_one_and_survives_detach(options):
    model, x = attached(**options), 3 * torch.randn(3000, 5)
    y = sampled(model, x, 0.3)
    before = model(x).detach()
    temperature = mireg.calibrate(model.train(), list(zip(x.split(500), y.split(500), strict=True)))
    best = minimize_scalar(lambda each: F.cross_entropy(before.double() / each, y).item(), bounds=(0.05, 5)).x
    assert temperature == pytest.approx(best, rel=2e-3) and model.training
    assert_close(mireg.detach(model).eval()(x), before / temperature, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ending", [nn.LogSoftmax(1), nn.Softmax(1), nn.Upsample(scale_factor=2)])
def test_a_segmenter_with_an_ending_and_a_void_label(ending):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), ending), 3 * torch.randn(50, 2, 8, 8)
    logits = model(x) if isinstance(ending, nn.Upsample) else model[0](x)
    y = Categorical(logits=logits.movedim(1, -1) / 2).sample()
    y[:, 0] = 255
    assert mireg.calibrate(model, [(x, y)], ignore_index=255) == pytest.approx(2, rel=0.15)
    assert mireg.calibrate(model, [(x, y)], ignore_index=255) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("labels", [1, 3])
def test_binary_and_multi_label(labels):
    model, x = nn.Linear(4, labels), 4 * torch.randn(5000, 4)
    y = torch.bernoulli((model(x) / 2).sigmoid()).detach()
    assert mireg.calibrate(model, [(x, y)], task="multilabel" if labels > 1 else None) == pytest.approx(2, rel=0.15)


def test_two_heads_that_are_averaged():
    model = timm.create_model("deit_tiny_distilled_patch16_224", depth=1, img_size=16, num_classes=3).eval()
    x = torch.randn(300, 3, 16, 16)
    before = model(x)
    temperature = mireg.calibrate(model, [(x, sampled(model, x, 0.2))])
    assert_close(model(x), before / temperature, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wrong", [0.0, 0.3])
def test_wrong_validation_labels_do_not_flatten_the_probabilities(wrong):
    torch.manual_seed(0)
    model, x = mireg.attach(nn.Linear(8, 5)), 8 * torch.randn(8000, 8)
    y = sampled(model, x, 1.0)
    criterion = mireg.InformationPenalty(mireg.NoisyLabelLoss(5), model.train())

    def corrupt(share):
        return y.where(torch.rand(len(y)) >= share, (y + torch.randint_like(y, 1, 5)) % 5)

    for rows, labels in zip(x.split(200), corrupt(0.3).split(200), strict=True):
        criterion(model(rows), labels).backward()
    assert mireg.calibrate(model, [(x, corrupt(wrong))]) == pytest.approx(1, abs=0.12)


def test_few_wrong_validation_labels_do_not_make_an_accurate_model_overconfident():
    torch.manual_seed(0)
    model, loss, x = nn.Linear(8, 5), mireg.NoisyLabelLoss(5), 40 * torch.randn(6000, 8)
    y = sampled(model, x, 1.0)
    y = y.where(torch.rand(len(y)) >= 0.3, (y + torch.randint_like(y, 1, 5)) % 5)
    batches = list(zip(x.split(200), y.split(200), strict=True))
    for rows, labels in batches:
        loss(model(rows), labels).backward()
    temperatures = [mireg.calibrate(deepcopy(model), [each], loss) for each in batches]
    assert min(temperatures) > 0.5 and max(temperatures) < 2


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("build", "temperature", "message"),
    [
        (tied, 0.3, "tied"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)), 0.3, "parametrized"),
        (lambda: nn.Sequential(nn.Linear(5, 3), nn.Tanh()), 0.2, "more than a linear map"),
        (Net, 1e-9, "all of them right"),
    ],
)
def test_it_refuses_and_changes_nothing(build, temperature, message):
    model, x = build(), torch.randn(500, 5)
    before = deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        mireg.calibrate(model, [(x, sampled(model, x, temperature))])
    assert_close(model.state_dict(), before, rtol=0, atol=0)
