"""The default β and AutoBeta, by what they do to a run."""

import math
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn
from torch.testing import assert_close

import mireg
from tests.support import Net, attached, batch

X, Y = map(torch.tensor, load_digits(return_X_y=True))
ORDER = torch.randperm(len(Y), generator=torch.Generator().manual_seed(0))
X, Y = X[ORDER].float() / 16, Y[ORDER]


def run(
    loss=F.cross_entropy,
    *,
    size=200,
    steps=400,
    every=20,
    step_loss=None,
    validation=F.cross_entropy,
    beta=mireg.AutoBeta,
):
    """Train on a few digits. Return the criterion, and the last validation loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    criterion = loss if beta is None else mireg.InformationPenalty(loss, mireg.attach(model), beta())
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step, rows in enumerate(torch.randint(size, (steps, 50)), 1):
        optimizer.zero_grad()
        x, y = X[rows], Y[rows]
        (criterion(model.train()(x), y) if step_loss is None else step_loss(criterion, model.train(), x, y)).backward()
        optimizer.step()
        decay.step()
        if step % every == 0:
            with torch.no_grad():
                held_out = validation(model.eval()(X[1300:]), Y[1300:])
            if beta is not None:
                criterion.step(held_out)
    return criterion, held_out.item()


@pytest.fixture(scope="module")
def steered():
    return run()


def test_auto_beta_stops_a_model_from_overfitting(steered):
    assert steered[1] < 0.85 * run(beta=None)[1]


def test_auto_beta_stays_low_when_there_is_no_gap(steered):
    assert run(validation=lambda *_: torch.tensor(0.05), size=1300, steps=100)[0].beta < steered[0].beta / 50


def test_auto_beta_fades_without_a_gap_and_is_back_at_once_with_one():
    model, (x, y) = attached(), batch(16)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.AutoBeta())
    betas = []
    for gap in [0.9] * 8 + [1.3]:
        for _ in range(10):
            criterion(model(x), y)
        betas.append(criterion.beta)
        criterion.step(gap * criterion.task_loss)
    assert betas[-1] < betas[0] / 20 and criterion.beta > betas[0]


@pytest.mark.parametrize("every", [4, 80])
def test_auto_beta_works_however_often_it_is_stepped(every):
    assert run(every=every, steps=560)[1] < 0.95 * run(steps=560, beta=None)[1]


def test_a_rise_that_went_too_far_is_taken_back_between_validations():
    model, (x, y) = attached(), batch(16)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.AutoBeta(beta=1.0))
    criterion(model(x), y)
    criterion.step(criterion.task_loss / 2)
    criterion(model(x), y)
    before = criterion.beta
    for _ in range(300):
        criterion(model(x), y)
    assert criterion.beta < before / 4


def mixed(x, y):
    share = torch.distributions.Beta(0.2, 0.2).sample().item()
    return x.lerp(x.flip(0), share), share


def soft_mixup(criterion, model, x, y):
    x, share = mixed(x, y)
    soft = F.one_hot(y, 10).float()
    return criterion(model(x), soft.lerp(soft.flip(0), share))


def mixup_as_two_losses(criterion, model, x, y):
    x, share = mixed(x, y)
    logits = model(x)
    return (1 - share) * criterion(logits, y) + share * criterion(logits, y.flip(0))


@pytest.mark.parametrize("beta", [None, mireg.AutoBeta()])
@pytest.mark.parametrize("factor", [0.01, 100])
def test_the_scale_of_the_loss_changes_nothing(kind, beta, factor):
    weights = []
    for scale in 1, factor:
        torch.manual_seed(0)
        model = mireg.attach(Net(), kind, deep=True)
        criterion = mireg.InformationPenalty(lambda *pair, s=scale: s * F.cross_entropy(*pair), model, deepcopy(beta))
        optimizer = torch.optim.SGD(model.parameters(), 0.1 / scale)
        for _ in range(12):
            x, y = batch(16)
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
            criterion.step(3.0 * scale)
        weights.append(model.state_dict())
    assert_close(*weights, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("beta", [None, mireg.AutoBeta()])
def test_the_penalty_is_a_small_share_of_the_loss_at_a_site_of_any_size(kind, beta):
    shares = []
    for width, side in (64, 1), (1024, 1), (64, 30):
        model = mireg.attach(nn.Sequential(nn.Conv2d(width, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()), kind)
        criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, deepcopy(beta))
        for _ in range(20):
            loss = criterion(model(torch.randn(16, width, side, side)), torch.randint(3, (16,)))
        shares.append((loss / criterion.task_loss).item() - 1)
    assert 0 < max(shares) < min(1.5 * min(shares), 0.15)


def test_stale_running_statistics_are_not_taken_for_overfitting():
    betas = []
    for normalizer in nn.Identity(), nn.BatchNorm1d(5):
        model, (x, y) = mireg.attach(nn.Sequential(normalizer, nn.Linear(5, 3))), batch(16)
        criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.AutoBeta())
        for _ in range(10):
            criterion(model(x), y)
        before = criterion.beta
        criterion.step(10.0)
        betas.append(criterion.beta / before)
    assert betas[0] > 2 and betas[1] == 1


def test_a_given_start_and_limit_are_prices_of_a_nat():
    model, (x, y) = attached(), batch(16)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.AutoBeta(beta=1e-3, max_beta=0.01))
    criterion.step(9.0)  # Before any training.
    assert_close(criterion(model(x), y), criterion.task_loss + 1e-3 * criterion.rate)
    for _ in range(40):
        criterion.step(9.0)
        criterion(model(x), y)
    assert criterion.beta == pytest.approx(0.01)
    with pytest.raises(ValueError, match="validation_loss"):
        criterion.step(math.nan)
    with pytest.raises(ValueError, match="task_loss"):
        criterion.penalty(model(x))


@pytest.mark.parametrize("beta", [None, mireg.AutoBeta()])
def test_a_batch_that_overflows_leaves_beta_finite(beta):
    model, (x, y) = attached(), batch()
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, deepcopy(beta))
    criterion(model(x * math.nan), y)
    assert criterion(model(x), y).isfinite() and criterion.beta > 0


@pytest.mark.parametrize(
    ("loss", "step_loss"),
    [
        (nn.CrossEntropyLoss(label_smoothing=0.1), None),
        (LabelSmoothingCrossEntropy(0.1), None),
        (nn.CrossEntropyLoss(torch.linspace(0.2, 3, 10)), None),
        (SoftTargetCrossEntropy(), soft_mixup),
        (nn.CrossEntropyLoss(), mixup_as_two_losses),
    ],
)
def test_auto_beta_works_with_smoothing_weights_and_mixup(loss, step_loss):
    """These regularize already, so it has less to add. It must do no harm."""
    options = {"step_loss": step_loss, "validation": F.cross_entropy if step_loss else loss}
    assert run(loss, **options)[1] < 1.02 * run(loss, beta=None, **options)[1]


def strengths(losses, batches=10, start=1.0):
    """After each (training, validation) pair of losses, with a first batch at `start`."""
    model, x = mireg.attach(Net(), prior="standard"), batch()[0]
    criterion = mireg.InformationPenalty(lambda z, value: 0 * z.sum() + value, model, mireg.AutoBeta())
    criterion(model(x), start)
    found = []
    for training, validation in losses:
        for _ in range(batches):
            criterion(model(x), training)
        criterion.step(validation)
        found.append(criterion.beta / abs(training) * 6)
    return found


def test_the_limit_grows_with_the_gain_on_the_validation_set():
    assert strengths([(0.01, 0.95)] * 8)[-1] == pytest.approx(1, rel=1e-3)
    assert strengths([(0.01, 0.5)] * 8)[-1] == pytest.approx(4, rel=1e-3)
    assert strengths([(0.001, 0.01)] * 8)[-1] == pytest.approx(30, rel=1e-3)


def test_a_rare_validation_moves_beta_further_and_a_frequent_one_less():
    frequent, usual, rare = (math.log(strengths([(1, 1.5)], batches)[0] / 0.05) for batches in (1, 20, 99))
    assert frequent == pytest.approx(usual / 4, rel=0.01) and rare == pytest.approx(2 * usual, rel=0.01)


def test_a_negative_loss_is_steered_like_any_other():
    assert strengths([(-2, -1)], start=-2)[0] > 0.1 and strengths([(-2, -2.5)], start=-2)[0] < 0.05


def test_two_tasks_without_overfitting_let_auto_beta_fade():
    model, (x, y) = mireg.attach(nn.Linear(5, 6)), batch(64)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.AutoBeta())

    def both(logits):
        return (criterion(logits[:, :3], y) + criterion(3 * logits[:, 3:], y)) / 2

    betas = []
    for _ in range(6):
        for _ in range(5):
            both(model.train()(x))
        betas.append(criterion.beta)
        with torch.no_grad():
            criterion.step(both(model.eval()(x)))
    assert betas[-1] < betas[0] / 5
