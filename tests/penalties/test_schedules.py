import gc
import math

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import mireg
from tests.support import attached, batch, penalty


def after_a_batch(schedule):
    model, (x, y) = attached(), batch()
    criterion = penalty(model, schedule)
    return criterion, lambda: criterion(model(x), y)


def share(criterion):
    """The penalty over the task loss."""
    return (criterion.beta * criterion.rate / criterion.task_loss).item()


def test_warmup_is_linear_and_a_validation_adds_no_step():
    criterion, train = after_a_batch(mireg.Warmup(0.4, 4))
    betas = [criterion.beta]
    for _ in range(5):
        train()
        criterion.step()
        criterion.step(1.0)
        betas.append(criterion.beta)
    assert betas == [0, 0.1, 0.2, 0.3, 0.4, 0.4]


def test_a_step_before_the_backward_is_harmless():
    criterion, train = after_a_batch(mireg.TargetRate(1.0))
    loss = train()
    criterion.step()
    loss.backward()
    assert criterion.model.fc.weight.grad.isfinite().all()


@pytest.mark.parametrize("nats", [2, 30])
def test_target_rate_ends_at_its_budget(nats):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    model = mireg.attach(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
    criterion, rates = penalty(model, mireg.TargetRate(nats)), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(y), (800, 64)):
        optimizer.zero_grad()
        criterion(model(x[rows].float() / 16), y[rows]).backward()
        optimizer.step()
        criterion.step()
        rates.append(criterion.rate)
    assert torch.stack(rates[-50:]).mean().item() == pytest.approx(nats, rel=0.1)


def test_auto_beta_fades_until_a_validation_shows_overfitting():
    criterion, train = after_a_batch(mireg.AutoBeta(beta=0.01))
    for _ in range(70):
        train()
    assert criterion.beta == pytest.approx(0.01 / math.e, rel=1e-4)
    criterion.step(criterion.task_loss * 0.7)
    train()
    assert criterion.beta == pytest.approx(0.01 / math.e / 2 * math.exp(-1 / 70), rel=1e-4)
    criterion.step(criterion.task_loss * 1.1)
    held = criterion.beta
    train()
    assert criterion.beta == held


def test_auto_beta_never_lets_a_huge_rate_swamp_the_first_step():
    model = mireg.attach(nn.Linear(20000, 3))
    criterion = penalty(model, mireg.AutoBeta())
    loss = criterion(model(torch.randn(4, 20000)), torch.randint(3, (4,)))
    assert criterion.rate > 1e4 and (loss / criterion.task_loss).item() == pytest.approx(3)


def test_auto_beta_follows_the_gap_within_its_limits():
    criterion, train = after_a_batch(mireg.AutoBeta(beta=1e-6, max_beta=0.2))
    criterion.step(9.0)  # Before any training.
    assert criterion.beta == 1e-6

    def validate(ratio):
        train()
        criterion.step()
        criterion.step(criterion.task_loss * ratio)
        return criterion.beta

    first = validate(1.06)
    assert share(criterion) == pytest.approx(1.06 - math.exp(0.05), rel=1e-3)
    assert validate(math.exp(0.05 - 0.01)) == pytest.approx(first * math.exp(-0.08), rel=1e-3)
    assert validate(9.0) == pytest.approx(0.2)
    assert validate(0.9) == pytest.approx(0.1)
    validate(0.01)
    assert share(criterion) == pytest.approx(0.02, rel=1e-4)
    with pytest.raises(ValueError, match="validation_loss"):
        criterion.step(math.nan)
    with pytest.raises(ValueError, match="task_loss"):
        criterion.penalty(criterion.model(batch()[0]))


@pytest.mark.parametrize(
    ("beta", "later_training", "expected"),
    [(0.03, 0.6, [0.01, 0.011]), (0.03, 0.3, [0.05, 1 / 30]), (1e-3, 0.6, [0.01, 1 / 30])],
    ids=["both losses rise", "overfitting", "too light to blame"],
)
def test_auto_beta_backs_off_when_the_penalty_does_harm(beta, later_training, expected):
    schedule, betas = mireg.AutoBeta(), []
    for training, validation in (0.4, 0.5), (later_training, 0.9), (0.2, 0.5):
        schedule.observe(torch.tensor(30.0), torch.tensor(training))
        if len(betas) == 1:
            schedule.beta.fill_(beta)
        schedule.step(validation)
        betas.append(schedule.beta.item())
    assert betas[1:] == pytest.approx(expected)


def test_a_schedule_that_is_never_stepped_says_so():
    _, train = after_a_batch(mireg.Warmup(0.1, 10))
    with pytest.warns(UserWarning, match="Warmup was never stepped"):
        for _ in range(200):
            train()
    with pytest.warns(UserWarning, match=r"AutoBeta was never stepped.*step\(validation_loss\)"):
        train = after_a_batch(mireg.AutoBeta())[1]
        for _ in range(20):
            train()
        del train
        gc.collect()


def test_beta_survives_a_cast_and_bad_settings_raise():
    assert after_a_batch(1e-7)[0].half().beta == 1e-7
    for build in lambda: mireg.Warmup(-1, 5), lambda: mireg.Warmup(1, 0), lambda: mireg.TargetRate(0):
        with pytest.raises(ValueError, match="must be"):
            build()
