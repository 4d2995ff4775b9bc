"""A forward is charged whole, whatever is done to its logits and however the loss is written."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.loss import JsdCrossEntropy
from torch import nn
from torch.testing import assert_close
from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

import mireg
from tests.support import BETA, Net, attached, batch, kl_at, penalty

STRENGTH = 0.02


@pytest.fixture
def model():
    return attached(prior="standard")


def added(model, loss, *args, beta=BETA, **options):
    """What the criterion adds to a loss."""
    own = {name: value for name, value in options.items() if name != "mask"}
    return mireg.InformationPenalty(loss, model, beta)(*args, **options) - loss(*args, **own)


def mean_in_place(z, y):
    loss = F.cross_entropy(z, y, reduction="sum")
    loss /= len(y)
    return loss


def summed_kl(z):
    return F.kl_div(z.log_softmax(1), torch.full_like(z, 1 / z.shape[1]), reduction="sum")


def dice(z, y):
    probs, one_hot = z.softmax(1), F.one_hot(y, z.shape[1]).movedim(-1, 1)
    axes = [0, *range(2, z.ndim)]
    return (1 - 2 * (probs * one_hot).sum(axes) / (probs + one_hot).sum(axes)).mean()


def reweighted(z, y):
    weights = torch.arange(1.0, z.shape[1] + 1)
    return F.cross_entropy(z, y, weights / weights.mean())


LOSSES = [
    F.cross_entropy,
    nn.CrossEntropyLoss(label_smoothing=0.1),
    mean_in_place,
    lambda z, y: F.cross_entropy(z, y, reduction="sum") * (1 / len(y)),
    lambda z, y: F.cross_entropy(z, y) + summed_kl(z),
    lambda z, y: summed_kl(z) + F.cross_entropy(z, y),
    lambda z, y: F.mse_loss(z, 0 * z.detach()) + F.cross_entropy(z, y),
    lambda z, y: (F.cross_entropy(z[:1], y[:1]) + F.cross_entropy(z[-1:], y[-1:])) / 2,
    lambda z, y: -5 - z.square().mean(),
    dice,
    reweighted,
]


def overwritten(z):
    z = z.clone()
    z[0, 0] -= 0.3
    return z


OPERATIONS = [
    lambda z: z / 2,
    lambda z: z.clone().mul_(2),
    lambda z: z.double().float(),
    lambda z: z.log_softmax(1),
    lambda z: z.softmax(0),
    lambda z: (z.tanh() * 0.9).acos(),
    lambda z: z[: len(z) // 2 + 1],
    lambda z: z[torch.arange(len(z)).roll(1)],
    lambda z: z.roll(1, 0),
    lambda z: z.flip(1),
    lambda z: z.sort(0).values,
    lambda z: z.cumsum(0),
    lambda z: z - z.mean(0),
    lambda z: z @ torch.ones(3, 3).tril().T,
    lambda z: torch.ones(len(z), len(z)).tril() @ z,
    lambda z: torch.cat([z, z]),
    lambda z: torch.cat([z, z.detach()]),
    lambda z: z[:1].expand(2, 3),
    lambda z: z.T.contiguous().T,
    lambda z: torch.fft.fft(z).real,
    overwritten,
]


@settings(max_examples=300)
@given(
    shape=st.sampled_from([(1,), (6,), (3, 4)]),
    chain=st.lists(st.sampled_from(OPERATIONS), max_size=4),
    loss=st.sampled_from(LOSSES),
    beta=st.sampled_from([BETA, None]),
    forwards=st.integers(1, 2),
    evaluation=st.sampled_from([torch.no_grad, torch.inference_mode, torch.enable_grad]),
)
def test_any_chain_of_operations_and_any_loss(shape, chain, loss, beta, forwards, evaluation):
    torch.manual_seed(0)
    model, inputs = mireg.attach(Net(), prior="standard"), [batch(*shape)[0] for _ in range(forwards)]
    criterion = mireg.InformationPenalty(loss, model, beta)

    def scored():
        logits = torch.stack([model(x) for x in inputs]).mean(0) if forwards > 1 else model(inputs[0])
        logits = logits.view(-1, 3)
        for operation in chain:
            logits = operation(logits)
        return logits, torch.arange(len(logits)) % 3

    logits, y = scored()
    rate = torch.stack([kl_at(model, x).mean() for x in inputs]).mean()
    price = STRENGTH * loss(logits, y).abs().detach() / 6 if beta is None else beta
    ours, expected = criterion(logits, y), loss(logits, y) + price * rate
    assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    weights = list(model.parameters())
    assert_close(
        *(torch.autograd.grad(each, weights, retain_graph=True) for each in (ours, expected)), rtol=1e-3, atol=1e-3
    )
    model.eval()
    with evaluation():
        logits, y = scored()
        assert torch.equal(criterion(logits, y), loss(logits, y))


@pytest.mark.parametrize("scale", [None, 2.0])
def test_every_forward_in_a_list_is_charged(model, scale):
    (first, y), (second, _) = batch(), batch()
    outputs = [model(first), model(second) if scale is None else scale * model(second)]
    extra = added(model, lambda views, y: sum(F.cross_entropy(each, y) for each in views), outputs, y)
    assert_close(extra, BETA * kl_at(model, torch.cat([first, second])).mean())


def test_timms_jensen_shannon_loss_charges_the_whole_batch(model):
    x, y = batch(6)
    assert_close(added(model, JsdCrossEntropy(), model(x), y), BETA * kl_at(model, x).mean())


@pytest.mark.parametrize("loss", [dice, reweighted, F.cross_entropy])
def test_a_segmenter_pays_for_each_pixel(loss):
    model, x = mireg.attach(nn.Sequential(nn.Conv2d(4, 3, 3, padding=1)), prior="standard"), torch.randn(2, 4, 5, 5)
    logits = model(x)
    assert_close(added(model, loss, logits, torch.randint(3, (2, 5, 5))), BETA * mireg.rate(logits).sum() / 50)


def test_a_loss_with_a_mask_of_its_own_gets_it(model):
    def masked(z, y, mask=None):
        losses = F.cross_entropy(z.transpose(1, 2), y, reduction="none")
        return losses.mean() if mask is None else losses[mask].mean()

    (x, y), mask = batch(3, 4), torch.arange(4) < torch.tensor([[4], [2], [1]])
    logits = model(x)
    value = mireg.InformationPenalty(masked, model, BETA)(logits, y, mask=mask)
    assert_close(value, masked(logits, y, mask) + BETA * kl_at(model, x)[mask].mean())


def test_ctc_with_a_mask(model):
    x, lengths = batch(2, 6)[0], torch.tensor([6, 4])
    mask = torch.arange(6) < lengths[:, None]
    args = model(x).log_softmax(2).transpose(0, 1), torch.tensor([[1, 2], [2, 1]]), lengths, torch.tensor([2, 2])
    assert_close(added(model, nn.CTCLoss(), *args, mask=mask), BETA * kl_at(model, x)[mask].mean())


def test_a_relative_price_is_linear_in_the_loss(model):
    (x, y), criterion = batch(6), penalty(model, None)
    logits = model(x)
    together = 0.3 * criterion(logits, y) + 0.7 * criterion(logits[:, :2], y % 2)
    task = 0.3 * F.cross_entropy(logits, y) + 0.7 * F.cross_entropy(logits[:, :2], y % 2)
    assert_close(together, task * (1 + STRENGTH * kl_at(model, x).mean() / 6))


def test_deeplab_with_its_auxiliary_head_and_a_void_label():
    model = deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=3, aux_loss=True)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(ignore_index=255), mireg.attach(model), BETA)
    y = torch.randint(3, (2, 32, 32))
    y[:, :8] = 255
    output = model(torch.randn(2, 3, 32, 32))
    for logits in output.values():
        assert_close(criterion(logits, y) - criterion.task_loss, BETA * mireg.rate(logits).sum() / (y != 255).sum())


def test_a_last_batch_of_one_that_is_squeezed():
    model, x = mireg.attach(nn.Linear(5, 1), prior="standard"), batch(1)[0]
    logits = model(x)
    assert_close(added(model, nn.BCEWithLogitsLoss(), logits.squeeze(), torch.ones(())), BETA * mireg.rate(logits)[0])


def test_a_model_that_returns_only_its_loss():
    class Own(Net):
        def forward(self, x, y=None):
            return super().forward(x) if y is None else F.cross_entropy(super().forward(x), y)

    model, (x, y) = attached(model=Own(), prior="standard"), batch()
    loss, rate = model(x, y), kl_at(model, x).mean()
    assert_close(penalty(model).penalty(loss), BETA * rate)
    assert_close(penalty(model, None).penalty(loss), STRENGTH * loss * rate / 6)


def test_a_loss_that_returns_its_parts_or_takes_the_target_first(model):
    x, y = batch()
    logits, expected = model(x), BETA * kl_at(model, x).mean()
    parts = mireg.InformationPenalty(lambda z, y: {"part": z.sum(), "loss": F.cross_entropy(z, y)}, model, BETA)(
        logits, y
    )
    assert_close(parts, {"part": logits.sum(), "loss": F.cross_entropy(logits, y) + expected})
    assert_close(added(model, lambda y, z: F.cross_entropy(z, y), y, logits), expected)
    assert_close(added(model, lambda z: z.square().mean(), logits), expected)


def test_no_operation_behind_the_layer_needs_to_be_known():
    class Unknown(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: F.rms_norm(x, [5]))
        backward = staticmethod(lambda ctx, grad: grad)

    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](Unknown.apply(self[0](x)))

    model, (x, y) = mireg.track(Model(mireg.GaussianBottleneck(5, prior="standard"), nn.Linear(5, 3))), batch(3, 4)
    y[:, 1:] = -100
    logits = model(x)
    value = added(model, F.cross_entropy, logits.view(-1, 3), y.view(-1))
    assert_close(value, BETA * mireg.rate(logits, positions=True)[:, 0].mean())


def test_the_wrapped_loss_runs_once_for_each_call(model):
    calls = []
    criterion = mireg.InformationPenalty(lambda z, y: calls.append(1) or F.cross_entropy(z, y), model, BETA)
    x, y = batch()
    for _ in range(101):
        criterion(model(x), y)
    assert len(calls) == 101


def test_in_eval_mode_nothing_is_added_and_any_gradient_can_be_taken(model):
    (x, y), criterion = batch(), penalty(model.eval())
    temperature = torch.ones((), requires_grad=True)
    criterion(model(x.requires_grad_()) / temperature, y).backward()
    assert (
        x.grad.any()
        and temperature.grad
        and not any(each.grad is not None and each.grad.any() for each in model.fc.bottleneck.parameters())
    )
    assert criterion.penalty(model(x)) == 0 and criterion.rate > 0
    criterion(nn.Linear(3, 3)(model(x).detach()), y).backward()
    assert criterion.rate is None


def test_logits_that_pass_no_bottleneck_are_refused_and_the_remedy_works():
    class Contrastive(Net):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(6, 4)

        def forward(self, x):
            features = self.body(x).tanh()
            return self.fc(features), self.other(features)

    model, (x, y) = mireg.attach(Contrastive()), batch()
    with pytest.raises(RuntimeError, match=r"mireg\.attach\(model, before='fc'\)"):
        penalty(model)(model(x)[0], y)
    logits = mireg.attach(model, before="fc")(x)[0]
    assert_close(added(model, F.cross_entropy, logits, y), BETA * mireg.rate(logits).mean())


def test_a_frozen_backbone_under_no_grad():
    class Frozen(Net):
        def forward(self, x):
            with torch.no_grad():
                features = self.body(x).tanh()
            return self.fc(features)

    model, (x, y) = mireg.attach(Frozen(), deep=True), batch()
    penalty(model, None)(model(x), y).backward()
    assert model.fc.bottleneck.noise.bias.grad.any() and model.body.bottleneck.noise.bias.grad is None


def test_features_that_a_hook_took_from_inside(model):
    seen, (x, y) = [], batch()
    model.fc.bottleneck.register_forward_hook(lambda layer, args, code: seen.append(code))
    model(x)
    assert_close(added(model, partial(F.cross_entropy), seen[0][:, :3], y), BETA * kl_at(model, x).mean())
