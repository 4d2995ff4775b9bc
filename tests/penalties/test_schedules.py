import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import mireg
from tests.support import Net, attached, batch, penalty


def after_a_batch(schedule):
    model, (x, y) = attached(), batch()
    criterion = penalty(model, schedule)
    return criterion, lambda: criterion(model(x), y)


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


def test_a_schedule_that_is_never_stepped_says_so():
    _, train = after_a_batch(mireg.Warmup(0.1, 10))
    with pytest.warns(UserWarning, match="Warmup was never stepped"):
        for _ in range(200):
            train()


def test_beta_survives_a_cast_and_bad_settings_raise():
    assert after_a_batch(1e-7)[0].half().beta == 1e-7
    for build in lambda: mireg.Warmup(-1, 5), lambda: mireg.Warmup(1, 0), lambda: mireg.TargetRate(0):
        with pytest.raises(ValueError, match="must be"):
            build()


def test_schedules_and_priors_are_exact_when_a_host_casts_buffers_or_changes_the_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        model, (x, y) = mireg.attach(Net()), batch()
        criterion = penalty(model, mireg.Warmup(1.0, 400))
        for buffer in (*criterion.buffers(), *model.buffers()):
            buffer.data = buffer.bfloat16()  # As FSDP does.
        for _ in range(300):
            criterion(model(x), y)
            criterion.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert criterion.beta == 0.75 and model.fc.bottleneck.prior.batches == 300
