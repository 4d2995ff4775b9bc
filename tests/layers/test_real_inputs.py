"""Blank positions, large batches, 16 bits and the less usual backward passes."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mireg
from tests.support import FAMILIES, Net, attached, batch, gradients, penalty


@pytest.mark.parametrize("batches", [0, 5])
@pytest.mark.parametrize("latent", [None, 8])
def test_the_gradient_of_a_position_stays_bounded_as_it_goes_blank(kind, prior, latent, batches):
    torch.manual_seed(0)
    layer, x = FAMILIES[kind](16, latent, prior=prior), torch.randn(8, 16)
    for _ in range(batches):
        mireg.rate(layer(torch.randn(32, 16)))
    norms = []
    for size in 1, 1e-2, 1e-4, 1e-7, 1e-12, 0:
        faint = torch.cat([size * x[:1], x[1:]]).requires_grad_()
        code = deepcopy(layer)(faint)
        (mireg.rate(code).sum() + code.sum()).backward()
        norms.append(faint.grad[0].norm().item())
    assert max(norms) < 100 * norms[0] and max(norms[3:]) < 3 * max(norms[:3])


def test_a_cnn_learns_on_a_black_background():
    torch.manual_seed(0)
    y = torch.randint(2, (512,))
    x = torch.zeros(512, 1, 12, 12)
    x[y == 0, 0, 5, 3:9] = x[y == 1, 0, 3:9, 5] = 1
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 8, 3, padding=1), nn.GELU()
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    for module in model[0], model[2], model[4]:
        nn.init.zeros_(module.bias)
    criterion = penalty(mireg.attach(model, deep=True), None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-6, total_iters=20)
    for rows in torch.randint(512, (100, 32)):
        optimizer.zero_grad()
        criterion(model(x[rows]), y[rows]).backward()
        optimizer.step()
        warmup.step()
    assert (model.eval()(x).argmax(1) == y).all()


def test_a_blank_first_batch_does_not_set_the_priors_scale():
    layer = mireg.GaussianBottleneck(6)
    mireg.rate(layer(torch.zeros(8, 6)))
    assert layer.prior.batches == 0 and mireg.rate(layer(torch.randn(8, 6))).max() < 50


@pytest.mark.parametrize("shape", [(32, 2048), (32, 4, 512)])
def test_every_scalar_gets_a_draw_of_its_own(shape):
    layer, x = mireg.GaussianBottleneck(shape[-1], prior="standard"), torch.ones(shape)
    noise = ((layer(x) - x) / layer.posterior(x).scale).detach().flatten(1)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-4
    assert (noise.abs().corrcoef() - torch.eye(32)).abs().max() < 0.15


@pytest.mark.parametrize("latent", [None, 4])
@pytest.mark.parametrize("cast_first", [False, True])
def test_the_noise_learns_in_a_16_bit_model(kind, latent, cast_first):
    model = mireg.attach(Net().to(torch.bfloat16 if cast_first else torch.float32), kind, latent_features=latent)
    layer, criterion = model.bfloat16().fc.bottleneck, penalty(model)
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    before, optimizer = deepcopy(trained), torch.optim.Adam(trained, 2e-5)
    x, y = batch(16)
    logits = model(x.bfloat16())
    criterion(logits, y).backward()
    optimizer.step()
    assert logits.dtype == torch.bfloat16
    assert all((new != old).float().mean() > 0.9 for new, old in zip(trained, before, strict=True))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_a_later_change_of_the_input_leaves_the_rate_alone(kind, context):
    model, x = mireg.attach(nn.Linear(5, 3), kind, prior="standard").eval(), batch()[0]
    expected = mireg.rate(model(x))
    with context():
        logits = model(x)
        x.mul_(5)
        assert_close(mireg.rate(logits), expected)


def test_batched_gradients(kind):
    model, x = attached(kind, before=["body", "fc"]), batch()[0].requires_grad_()
    logits, seeds = model(x), torch.randn(2, 4, 3)
    one_by_one = [torch.autograd.grad(logits, x, seed, retain_graph=True)[0] for seed in seeds]
    assert_close(torch.autograd.grad(logits, x, seeds, is_grads_batched=True)[0], torch.stack(one_by_one))


@pytest.mark.parametrize("saved", [[torch.ops.aten.mm.default, torch.ops.aten.addmm.default], None])
def test_selective_checkpointing(kind, saved):
    model, (x, y) = attached(kind, before=["body", "fc"]), batch()
    plain = deepcopy(model)
    policy = saved or (lambda *_, **__: CheckpointPolicy.PREFER_SAVE)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    torch.manual_seed(0)
    penalty(model)(checkpoint(model, x, use_reentrant=False, context_fn=contexts), y).backward()
    torch.manual_seed(0)
    penalty(plain)(plain(x), y).backward()
    assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)
