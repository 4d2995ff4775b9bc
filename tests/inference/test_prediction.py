from concurrent.futures import ThreadPoolExecutor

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


@pytest.mark.parametrize("remembered", [0, 2**28])
def test_what_comes_before_an_inner_site_runs_once(monkeypatch, remembered):
    monkeypatch.setattr(draws, "MAX_PREFIX", remembered)
    model, x = timm.create_model("test_resnet", num_classes=3, zero_init_last=False), torch.randn(2, 3, 32, 32)
    mireg.attach(model, after="layer2", initial_noise=3.0)
    runs = [count_runs(module) for module in (model.conv1, model.layer1, model.layer2[0].conv1)]
    torch.manual_seed(1)
    probs = mireg.predict(model, x, samples=3).probs
    assert list(map(len, runs)) == [1, 1, 1] and model.bn1.num_batches_tracked == 0
    torch.manual_seed(1)
    assert_close(probs, by_hand(model, x, 3).mean(0))


@pytest.mark.parametrize("remembered", [0, 2**28])
def test_a_skip_connection_and_a_change_in_place_are_replayed_right(monkeypatch, remembered):
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third, self.fc = (nn.Linear(300, 300) for _ in range(4))

        def forward(self, x):
            early = self.first(x)
            early += self.third(self.second(early))
            return self.fc(early)

    monkeypatch.setattr(draws, "MAX_PREFIX", remembered)
    model, x = mireg.attach(Skipping(), before="third"), torch.randn(8, 300)
    assert_close(mireg.predict(model, x, samples=100).mean, model.eval()(x), atol=0.05, rtol=0)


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


def test_threads_leave_eval_mode_deterministic():
    model, x = attached().eval(), batch()[0]
    expected = model(x)

    def work(at):
        return mireg.predict(model, x, samples=4).probs.shape == (4, 3) if at % 2 else torch.equal(model(x), expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))
    assert torch.equal(model(x), expected)
