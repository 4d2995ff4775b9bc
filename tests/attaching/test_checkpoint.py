import io
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn
from torch.testing import assert_close

import mireg
from tests.support import LaplaceBottleneck, Net, attached, batch, penalty

FIXTURES = Path(__file__).parents[1] / "checkpoints"


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def same_function(a, b):
    x = batch()[0]
    first, second = a.eval()(x), b.eval()(x)
    assert torch.equal(first, second) and torch.equal(mireg.rate(first), mireg.rate(second))


@pytest.mark.parametrize("options", [{}, {"latent_features": 2, "prior": "learned"}, {"after": "body"}])
@pytest.mark.parametrize("through", [through_torch, lambda state: load(save(state))])
def test_load_needs_no_attach_arguments(kind, options, through):
    model = mireg.attach(Net(), kind, **options)
    mireg.rate(model(batch()[0]))
    same_function(mireg.load(Net(), through(model.state_dict())), model)


def test_load_into_a_wrapper_with_a_users_layer_after_averaging():
    model = nn.Sequential(attached(LaplaceBottleneck))
    averaged = {key: ((value.double() + value) / 2).float() for key, value in model.state_dict().items()}
    same_function(mireg.load(nn.Sequential(Net()), averaged), model)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    model = Net()
    model.body = nn.Linear(2, 6)
    before = deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"1 of another shape \(first: 'body.weight'\)"):
        mireg.load(model, attached().state_dict())
    assert_close(model.state_dict(), before)


def test_weights_of_another_kind_of_layer_are_refused():
    with pytest.raises((ValueError, RuntimeError), match=r"mireg\.load"):
        saved = attached("lognormal", latent_features=2, max_std=0.3).state_dict()
        attached("lognormal", latent_features=2).load_state_dict(saved)


def test_weights_load_whatever_noise_they_started_from():
    model, fresh = attached(initial_noise=2.0), attached()
    fresh.load_state_dict(model.state_dict())
    same_function(fresh, model)


def test_a_newer_format_is_refused():
    state = attached().state_dict()
    state["fc.bottleneck._extra_state"] = torch.tensor(list(b'{"format": 99}'), dtype=torch.uint8)
    with pytest.raises(ValueError, match="Upgrade mireg"):
        mireg.load(Net(), state)


@pytest.mark.parametrize(
    "name", [f"{kind}-{form}" for kind in ("gaussian", "lognormal", "rbm") for form in ("default", "latent")]
)
def test_released_checkpoints_still_open(name):
    """The files are never regenerated. Each holds a `Net`, an input, and the logits and rates that it gave."""
    state = load_file(FIXTURES / f"format1-{name}.safetensors")
    x, logits, rate = (state.pop(f"expected.{key}") for key in ("x", "logits", "rate"))
    output = mireg.load(Net(), state).eval()(x)
    assert_close((output, mireg.rate(output)), (logits, rate), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("beta", [None, 1e-2, mireg.Warmup(0.1, 8), mireg.TargetRate(1.0), mireg.AutoBeta()])
def test_a_run_resumes_exactly(kind, beta):
    def start(model):
        return model, penalty(model, deepcopy(beta)), torch.optim.Adam(model.parameters(), 1e-2)

    def run(parts, steps):
        model, criterion, optimizer = parts
        for step in steps:
            torch.manual_seed(step)
            x, y = batch()
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
            criterion.step(2.0 if step % 2 else None)

    whole = start(mireg.attach(Net(), kind))
    run(whole, range(3))
    saved = through_torch([part.state_dict() for part in whole])
    run(whole, range(3, 6))
    resumed = start(mireg.load(Net(), saved[0]))
    resumed[1].load_state_dict(load(save(saved[1])))
    resumed[2].load_state_dict(saved[2])
    run(resumed, range(3, 6))
    assert_close([part.state_dict() for part in resumed[:2]], [part.state_dict() for part in whole[:2]], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "beta"),
    [("fixed", None), ("warmup", mireg.Warmup(0.1, 8)), ("target", mireg.TargetRate(1.0)), ("auto", mireg.AutoBeta())],
)
def test_released_runs_go_on(name, beta):
    """Each file holds a model, its criterion and its optimizer after four steps, and what the next step gave."""
    state = load_file(FIXTURES / f"format1-run-{name}.safetensors")

    def part(prefix):
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    model, expected = mireg.load(Net(), part("model.")), part("expected.")
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(torch.ones(3)), model, beta)
    criterion.load_state_dict(part("criterion."))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    moments = {at: part(f"optimizer.{at}.") for at in range(len(list(model.parameters())))}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    with mireg.sampling(model, False):
        loss = criterion(model(expected["x"]), expected["y"])
    assert_close(loss, criterion.task_loss + expected["beta"] * criterion.rate)
    loss.backward()
    optimizer.step()
    criterion.step(2.0 if name == "auto" else None)
    if name == "auto":  # Its rule is another now, and goes on from the saved β.
        assert 0.01 < criterion.beta < 1
    else:
        assert_close(dict(model.named_parameters()), part("next."))
        assert criterion.beta == pytest.approx(expected["next_beta"].item(), rel=1e-4)


def test_a_description_that_its_tensors_do_not_back_allocates_nothing(monkeypatch):
    state = attached("rbm").state_dict()
    text = bytes(state["fc.bottleneck._extra_state"].tolist()).replace(b'"in_features": 6', b'"in_features": 12000')
    state["fc.bottleneck._extra_state"] = torch.tensor(list(text), dtype=torch.uint8)
    model, filled = Net(), []
    monkeypatch.setattr(nn.init, "normal_", lambda tensor, **_: filled.append(tensor.device.type))
    with pytest.raises(ValueError, match="damaged"):
        mireg.load(model, state)
    assert filled == ["meta"] and not mireg.bottlenecks(model)
