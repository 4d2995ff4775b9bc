"""What outputs and losses keep alive."""

import gc
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mireg
from tests.support import LaplaceBottleneck, penalty


def bytes_in_tensors():
    gc.collect()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain = [
            each for each in gc.get_objects() if type(each) is torch.Tensor and not torch._is_functional_tensor(each)
        ]
    storages = [each.untyped_storage() for each in plain if each.is_cpu and torch._C._has_storage(each)]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "lognormal"},
        {"kind": "rbm", "latent_features": 64},
        {"prior": "learned"},
        {"kind": LaplaceBottleneck},
    ],
)
@pytest.mark.parametrize("with_the_penalty", [True, False])
def test_nothing_large_outlives_the_backward_pass(options, with_the_penalty):
    model = nn.Sequential(nn.Conv2d(2, 64, 1), nn.ReLU(), nn.Conv2d(64, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    mireg.attach(model, **options)
    criterion = penalty(model) if with_the_penalty else nn.CrossEntropyLoss()
    x, y = torch.randn(16, 2, 16, 16), torch.randint(8, (16,))
    total, kept, sizes = 0, [], []
    for step in range(25):
        kept.append(model(x))
        loss = criterion(kept[-1], y)
        loss.backward()
        total += loss
        sizes += [bytes_in_tensors()] if step in (4, 24) else []
    assert (sizes[1] - sizes[0]) / (20 * len(x)) < 200  # For each example. Its features take 65,536.


def test_a_kept_output_keeps_its_rate_and_says_what_it_has_lost():
    model, x = mireg.attach(nn.Linear(4, 3)), torch.randn(2, 5, 4)
    logits = model(x)
    rates = mireg.rate(logits)
    rates.sum().backward()
    assert mireg.MutualInformation("marginal")(logits) > 0
    model(x)
    assert_close(mireg.rate(logits), rates)
    with pytest.raises(RuntimeError, match="before the next forward"):
        mireg.rate(logits, positions=True)


def test_a_retained_graph_keeps_everything():
    model, x = mireg.attach(nn.Linear(4, 3)), torch.randn(2, 5, 4)
    logits = model(x)
    logits.sum().backward(retain_graph=True)
    model(x)
    assert mireg.rate(logits, positions=True).requires_grad


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_kept_logits_hold_a_bounded_memory(context):
    model, x = mireg.attach(nn.Linear(512, 10)).eval(), torch.randn(256, 512)
    before = bytes_in_tensors()
    with context():
        kept = [model(x) for _ in range(200)]
        assert bytes_in_tensors() - before < 64e6
        for _ in range(200):  # Outputs that are gone take none of the room.
            model(x)
        assert_close(mireg.rate(kept[-50]), mireg.rate(model(x)))
        with pytest.raises(RuntimeError, match="before the next forward"):
            mireg.rate(kept[0])
