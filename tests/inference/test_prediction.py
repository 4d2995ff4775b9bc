import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import mireg
from mireg.inference import draws
from tests.support import Net, attached, batch


def count_runs(module):
    runs = []
    module.register_forward_hook(lambda *_: runs.append(None))
    return runs


def by_hand(model, x, samples):
    with mireg.sampling(model.eval()), torch.no_grad():
        return torch.stack([model(x).softmax(-1) for _ in range(samples)])


def test_predict_is_the_mean_softmax_with_one_backbone_pass(kind):
    model, x = attached(kind), batch()[0]
    runs = count_runs(model.body)
    result = mireg.predict(model, x, samples=4000)
    assert len(runs) == 1 and model.training
    probs = by_hand(model, x, 2000)
    total, each = (torch.distributions.Categorical(p).entropy() for p in (probs.mean(0), probs))
    assert_close((result.probs, result.entropy), (probs.mean(0), total), atol=0.01, rtol=0)
    assert_close(result.disagreement, total - each.mean(0), atol=0.004, rtol=0)
    assert_close(result.rate, mireg.rate(model(x)))


def test_deep_sites_take_one_pass_a_sample_and_leave_batch_norm_alone():
    model = mireg.attach(timm.create_model("test_resnet", num_classes=3), after="layer1")
    runs = count_runs(model.fc)
    assert mireg.predict(model, torch.randn(2, 3, 32, 32), samples=3).probs.shape == (2, 3)
    assert len(runs) == 3 and model.bn1.num_batches_tracked == 0


def test_a_model_that_mixes_the_batch_after_the_layer_is_still_right():
    class Skip(Net):
        def forward(self, x):
            return super().forward(x) + x[:, :3]

    model, x = attached(model=Skip()), batch()[0]
    assert_close(mireg.predict(model, x, samples=500).probs, by_hand(model, x, 500).mean(0), atol=0.03, rtol=0)


def test_more_samples_than_fit_take_several_passes(monkeypatch):
    monkeypatch.setattr(draws, "MAX_ELEMENTS", 4 * 7 * 6 * 3)
    model = attached()
    runs = count_runs(model.body)
    assert_close(mireg.predict(model, batch(4, 7)[0], samples=8).probs.sum(-1), torch.ones(4, 7))
    assert len(runs) == 3


def test_one_logit_gives_two_classes_and_a_dense_head_gives_classes_last():
    assert mireg.predict(mireg.attach(nn.Sequential(nn.Linear(5, 1))), batch()[0]).probs.shape == (4, 2)
    dense = mireg.attach(nn.Sequential(nn.Conv2d(5, 3, 1)))
    assert mireg.predict(dense, torch.randn(2, 5, 6, 7)).probs.shape == (2, 6, 7, 3)


def test_sampling_switches_the_noise_alone(kind):
    model, x = mireg.attach(nn.Sequential(nn.Dropout(), nn.Linear(5, 3)), kind).eval(), batch()[0]
    quiet = model(x)
    with mireg.sampling(model):
        assert not torch.equal(model(x), quiet) and not model[0].training
        with mireg.sampling(model, False):
            assert torch.equal(model(x), quiet)
    assert torch.equal(model(x), quiet)
    with pytest.raises(ValueError, match="samples"):
        mireg.predict(model, x, samples=0)


def test_predict_leaves_no_eval_cache_in_a_training_model():
    model = mireg.attach(timm.create_model("levit_128s", num_classes=3))
    model.stem.eval()
    mireg.predict(model, torch.randn(1, 3, 224, 224))
    assert not any(getattr(module, "attention_bias_cache", None) for module in model.modules())
    assert model.training and not model.stem.training


def test_a_model_that_is_only_a_head():
    assert mireg.predict(mireg.attach(nn.Linear(5, 3)), batch()[0]).rate.shape == (4,)
