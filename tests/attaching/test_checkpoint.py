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


BETAS = {"warmup": mireg.Warmup(0.1, 8), "target": mireg.TargetRate(1.0), "auto": mireg.AutoBeta()}


@pytest.mark.parametrize(
    "file",
    [
        *(f"{release}-run-{name}" for release in ("format1", "criterion2") for name in ("fixed", *BETAS)),
        "criterion2-run-default",
    ],
)
def test_released_runs_go_on(file):
    """Each file holds a model, its criterion and its optimizer after some steps, and what the next step gave."""
    state, name = load_file(FIXTURES / f"{file}.safetensors"), file.rpartition("-")[2]
    beta = deepcopy(BETAS.get(name))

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
    # These prices followed a running mean of the loss, and now follow the batch's own.
    relative = file in ("criterion2-run-auto", "criterion2-run-default")
    assert_close(loss - criterion.task_loss, expected["beta"] * criterion.rate, rtol=0.15 if relative else 1e-4, atol=0)
    loss.backward()
    optimizer.step()
    criterion.step(2.0 if name == "auto" else None)
    if relative:
        assert_close(dict(model.named_parameters()), part("next."), rtol=0, atol=2e-3)
        assert criterion.beta == pytest.approx(expected["next_beta"].item(), rel=0.5)
    elif name == "auto":  # Its rule is another now, and goes on from the saved β.
        assert 0.01 < criterion.beta < 1
    else:
        assert_close(dict(model.named_parameters()), part("next."))
        assert criterion.beta == pytest.approx(expected["next_beta"].item(), rel=1e-4)


def test_a_description_that_its_tensors_do_not_back_allocates_nothing(monkeypatch):
    state = attached("rbm").state_dict()
    text = bytes(state["fc.bottleneck._extra_state"].long().tolist()).replace(
        b'"in_features": 6', b'"in_features": 12000'
    )
    state["fc.bottleneck._extra_state"] = torch.tensor(list(text), dtype=torch.uint8)
    model, filled = Net(), []
    monkeypatch.setattr(nn.init, "normal_", lambda tensor, **_: filled.append(tensor.device.type))
    with pytest.raises(ValueError, match="damaged"):
        mireg.load(model, state)
    assert filled == ["meta"] and not mireg.bottlenecks(model)


def test_a_newer_criterion_state_is_refused_and_an_assigned_beta_is_kept():
    criterion, fresh = penalty(attached(), None), penalty(attached(), None)
    criterion.beta = 0.25
    fresh.load_state_dict(criterion.state_dict())
    assert fresh.beta == 0.25
    with pytest.raises(ValueError, match="Upgrade mireg"):
        fresh.load_state_dict({**criterion.state_dict(), "version": torch.tensor(99.0)})


def ema(states):
    average = deepcopy(states[0])
    for _ in range(3000):
        for key, value in average.items():
            value.copy_(0.9999 * value + 0.0001 * states[1][key])
    return average


@pytest.mark.parametrize(
    "average", [lambda states: {key: sum(each[key] for each in states) / 3 for key in states[0]}, ema]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dicts_survive_arithmetic(kind, average, dtype):
    averaged = average([attached(kind).to(dtype).state_dict() for _ in range(3)])
    model = attached(kind)
    model.load_state_dict(averaged)
    same_function(mireg.load(Net(), averaged), model)


def test_a_checkpoint_of_parameters_and_buffers_alone_is_whole():
    """That is what DeepSpeed's ZeRO-3 saves."""
    model = attached("rbm")
    same_function(mireg.load(Net(), dict([*model.named_parameters(), *model.named_buffers()])), model)


def test_a_model_from_the_meta_device_keeps_its_description():
    with torch.device("meta"):
        model = mireg.attach(Net())
    source = attached()
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    same_function(mireg.load(Net(), model.state_dict()), source)
