from copy import deepcopy

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.utils import reparameterize_model
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import mireg
from tests.support import Net


@pytest.mark.parametrize(
    "head", [lambda: nn.Linear(6, 3), lambda: nn.Linear(6, 3, bias=False), lambda: nn.Conv2d(6, 3, 1)]
)
def test_detach_folds_a_projection_into_the_head(head):
    stock = nn.Sequential(head())
    x = torch.randn(4, 6, 2, 2) if isinstance(stock[0], nn.Conv2d) else torch.randn(4, 6)
    model = mireg.attach(deepcopy(stock), latent_features=2).eval()
    expected = model(x)
    stock.load_state_dict(mireg.detach(model).state_dict())
    assert_close(stock(x), expected)


@pytest.mark.parametrize("options", [{"kind": "rbm"}, {"kind": "lognormal", "latent_features": 2}])
def test_detach_refuses_what_it_cannot_keep(options):
    model = mireg.attach(mireg.attach(Net(), before="body"), **options)
    with pytest.raises(ValueError, match=r"torch\.export"):
        mireg.detach(model)
    assert len(mireg.bottlenecks(model)) == 2


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.normalize(x, dim=-1))


class Clamping(mireg.GaussianBottleneck):
    def posterior(self, x):
        return super().posterior(x.clamp(-10, 10))


class Tied(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), head(4, 4)

    def forward(self, x):
        return self.head(20 * self.body(x).tanh())


CHANGES = {
    "weight norm": lambda model: parametrizations.weight_norm(model.head),
    "spectral norm": lambda model: parametrizations.spectral_norm(model.head),
    "pruning": lambda model: prune.l1_unstructured(model.head, "weight", 0.5),
    "tied weight": lambda model: setattr(model.body, "weight", model.head.weight),
    "tied bias": lambda model: setattr(model.body, "bias", model.head.bias),
    "shared memory": lambda model: setattr(model.body, "weight", nn.Parameter(model.head.weight.data)),
    "input hook": lambda model: model.head.register_forward_pre_hook(lambda _, args: args[0].relu()),
    "output hook": lambda model: model.head.register_forward_hook(lambda _, args, output: output + args[0]),
    "own forward": lambda model: setattr(model.head, "forward", lambda x: nn.Linear.forward(model.head, x.abs())),
    "layer hook": lambda model: model.head.bottleneck.register_forward_hook(lambda *seen: seen[2].relu()),
    "frozen": lambda model: model.requires_grad_(False),
}


@settings(max_examples=150)
@given(
    head=st.sampled_from([nn.Linear, nn.Linear, Scaled]),
    kind=st.sampled_from(["gaussian", "gaussian", "lognormal", "rbm", Clamping]),
    latent=st.sampled_from([None, 2]),
    change=st.sampled_from([None, *CHANGES]),
    hook_too=st.booleans(),
)
def test_detach_keeps_the_function_or_refuses_and_changes_nothing(head, kind, latent, change, hook_too):
    model, x = mireg.attach(Tied(head), kind, latent_features=latent), torch.randn(8, 4)
    for name in filter(None, [change, hook_too and "input hook"]):
        CHANGES[name](model)
    expected, before = model.eval()(x), deepcopy(model.state_dict())
    is_plain = (head, kind, change, hook_too) == (nn.Linear, "gaussian", None, False)
    try:
        mireg.detach(model)
    except ValueError:
        assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert not is_plain and (latent or kind not in ("gaussian", "lognormal") or change == "layer hook")
    else:
        assert not mireg.bottlenecks(model)
    assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


def test_fusing_a_head_does_not_drop_a_latent_layer_unnoticed():
    model, x = (
        mireg.attach(timm.create_model("repvit_m0_9", num_classes=3), latent_features=2),
        torch.randn(2, 3, 32, 32),
    )
    expected = model.eval()(x)
    with pytest.raises(RuntimeError, match=r"mireg\.detach"):
        reparameterize_model(model)(x)
    assert_close(reparameterize_model(mireg.detach(model))(x), expected, rtol=1e-3, atol=1e-4)
