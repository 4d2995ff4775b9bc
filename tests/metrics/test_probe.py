import json
import math
from copy import deepcopy

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import mireg
from mireg.metrics.prober import Prober


@pytest.fixture(scope="module")
def clusters():
    """Four far clusters and a head that tells them apart, which takes log 4 nats."""
    torch.manual_seed(0)
    centres, y = 2 * torch.randn(4, 24), torch.randint(4, (1024,))
    model = nn.Sequential(nn.Identity(), nn.Linear(24, 4))
    model[1].weight.data, model[1].bias.data = centres / 4, -centres.square().sum(1) / 8
    return model, list(zip((centres[y] + 0.3 * torch.randn(1024, 24)).split(128), y.split(128), strict=True))


def test_it_finds_the_nats_that_the_labels_need_from_any_initial_noise(clusters):
    quiet, loud = (
        mireg.probe(*clusters, prices=[0.003, 0.03], initial_noise=start, progress=False) for start in (0.02, 4.0)
    )
    assert quiet.information == pytest.approx(loud.information, rel=0.05)
    assert quiet.information[0] > quiet.information[1] and quiet.accuracy[0] > 0.99 * quiet.clean_accuracy
    assert math.log(4) < quiet.needed(0.05) < math.log(4) + 0.4


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("site", [{}, {"after": "layer2"}])
def test_the_model_is_left_as_it_was_and_what_comes_before_the_site_runs_once(site, attached, capsys):
    model = timm.create_model("test_resnet", num_classes=3)
    model = mireg.attach(model) if attached else model
    runs, x = [], torch.randn(24, 3, 32, 32)
    model.conv1.register_forward_hook(lambda _, args, __: runs.append(len(args[0])))
    before = deepcopy(model.state_dict()), torch.get_rng_state()
    attributes = [set(vars(each)) for each in model.modules()]
    curve = mireg.probe(model, x.split(12), steps=2, **site)
    assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert [set(vars(each)) for each in model.modules()] == attributes and model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert runs == [12, 12] and "100" in capsys.readouterr().err
    assert curve.maps.shape == (len(curve.prices), *((12, 4, 4) if site else (12,)))
    if attached:
        assert mireg.rate(model(x)).shape == (24,)


def test_tokens_leave_their_padding_out():
    config = hf.BertConfig(hidden_size=12, num_hidden_layers=2, vocab_size=9, intermediate_size=8)
    ids = torch.randint(1, 9, (20, 5)) * (torch.arange(5) < torch.randint(2, 6, (20, 1)))
    batch = {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.randint(2, (20,))}
    curve = mireg.probe(
        hf.BertForSequenceClassification(config), [batch], after="bert.encoder.layer.0", steps=2, progress=False
    )
    assert torch.equal(curve.maps[0] > 0, ids > 0)


def test_refusals_leave_the_model_as_it_was(clusters, monkeypatch):
    model, loader = clusters
    with pytest.raises(ValueError, match="too few"):
        mireg.probe(model, [torch.ones(8, 24)])
    with pytest.raises(ValueError, match="classifier"):
        mireg.probe(model, loader, task="regression")
    monkeypatch.setitem(mireg.probe.__globals__, "MAX_BYTES", 50_000)
    with pytest.raises(ValueError, match=r"examples=\d+"):
        mireg.probe(model, loader)
    assert not mireg.bottlenecks(model) and not model._forward_hooks


def test_several_sites_share_one_pass():
    model, x, runs = timm.create_model("test_resnet", num_classes=3), torch.randn(24, 3, 32, 32), []
    model.conv1.register_forward_hook(lambda _, args, __: runs.append(len(args[0])))
    curves = mireg.probe(model, x.split(12), after="layer*", prices=[1e-4], steps=2, progress=False)
    assert list(curves) == ["layer1", "layer2", "layer3", "layer4"] and runs == [12, 12]
    alone = mireg.probe(model, x.split(12), after="layer3", prices=[1e-4], steps=2, progress=False)
    assert curves["layer3"].information == pytest.approx(alone.information, rel=0.1)
    assert json.loads(json.dumps(alone.to_dict()))["accuracy"] == alone.accuracy


def test_the_prices_are_lowered_until_the_accuracy_is_kept():
    torch.manual_seed(0)
    curve = mireg.probe(nn.Linear(8, 50), torch.randn(1000, 8).split(250), steps=60, progress=False)
    assert len(curve.prices) > 6 and curve.needed(0.05) < math.inf


def test_an_ignored_label_does_not_count(clusters):
    model, loader = clusters
    loader = [(x, y.where(torch.arange(len(y)) % 2 == 0, 255)) for x, y in loader]
    assert mireg.probe(model, loader, prices=[1e-3], steps=5, ignore_index=255, progress=False).clean_accuracy == 1


def test_the_accuracy_is_of_examples_that_the_noise_was_not_fitted_to(clusters, monkeypatch):
    fitted, distortion = [], Prober._distortion

    def spy(self, logits, batch):
        value = distortion(self, logits, batch)
        fitted.append(torch.autograd.grad(value, logits, retain_graph=True)[0].any(1))
        return value

    monkeypatch.setattr(Prober, "_distortion", spy)
    model, ((x, y), *_) = clusters
    mireg.probe(model, [(x, y)], prices=[0.01], steps=1, progress=False)
    curve = mireg.probe(model, [(x, (y + fitted[0]) % 4)], prices=[0.001], steps=1, progress=False)
    assert 0.3 < fitted[0].float().mean() < 0.7 and curve.clean_accuracy == curve.accuracy[0] == 1
