"""The RBM against enumeration."""

from copy import deepcopy
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mireg


def states(width):
    return torch.tensor(list(product([0.0, 1.0], repeat=width)))


def small(seed=0, **options):
    torch.manual_seed(seed)
    rbm = mireg.BernoulliRBMBottleneck(4, 3, **options)
    for parameter in rbm.parameters():
        nn.init.normal_(parameter)
    return rbm


def negative_energy(rbm, v):
    own = -0.5 * (v - rbm.visible_bias).square().sum(1) if rbm.gaussian else v @ rbm.visible_bias
    return (own[:, None] + v @ rbm.weight.T @ states(3).T + states(3) @ rbm.hidden_bias).detach()


@given(seed=st.integers(0, 999), visible=st.sampled_from(["bernoulli", "gaussian"]))
def test_free_energy_and_rate_match_enumeration(seed, visible):
    rbm, v = small(seed, visible=visible, prior="standard"), states(4)
    assert_close(rbm.free_energy(v), -negative_energy(rbm, v).logsumexp(1))
    q = negative_energy(rbm, v).softmax(1)
    assert_close(mireg.rate(rbm(v)), (q * (8 * q).log()).sum(1), atol=1e-5, rtol=1e-4)


def test_gibbs_sampling_reaches_the_models_distribution():
    rbm = small()
    index = (rbm.gibbs(torch.zeros(20000, 4), steps=30) @ torch.tensor([8.0, 4, 2, 1])).long()
    expected = negative_energy(rbm, states(4)).logsumexp(1).softmax(0)
    assert_close(index.bincount(minlength=16) / 20000, expected, atol=0.012, rtol=0)


def test_codes_are_hard_and_pass_a_gradient():
    x = torch.randn(50, 4, requires_grad=True)
    code = small()(x)
    code.sum().backward()
    assert set(code.unique().tolist()) == {0.0, 1.0} and x.grad.abs().min() > 0


def test_saturated_units_have_an_exact_rate():
    rbm = mireg.BernoulliRBMBottleneck(1, 2, prior="standard")
    rbm.weight.data = torch.tensor([[200.0], [-200.0]])
    assert_close(mireg.rate(rbm(torch.ones(1, 1))), torch.tensor([4.0]).log())


@pytest.mark.parametrize("options", [{}, {"steps": 3}, {"persistent": True}, {"momentum": lambda epoch: 0.9}])
def test_fit_approaches_the_best_likelihood(options):
    data = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]]).repeat(105, 1)
    rbm = mireg.BernoulliRBMBottleneck(4, 3)
    rbm.fit(data, epochs=40, batch_size=20, progress=False, **options)
    likelihood = -rbm.free_energy(data).mean() - (-rbm.free_energy(states(4))).logsumexp(0)
    assert likelihood > -1.0  # The best is −0.69, and an untrained model has −2.77.


def test_gaussian_visible_units_learn_clusters_at_any_scale():
    data = 5000 + 1000 * (torch.randn(400, 1).sign() + 0.2 * torch.randn(400, 8))
    rbm = mireg.BernoulliRBMBottleneck(8, 4, visible="gaussian")
    errors = rbm.fit(data, epochs=60, batch_size=20, progress=False)
    assert errors[-1] < 0.15 < errors[0]
    assert abs(rbm.gibbs(data).mean() - data.mean()) < 200


def test_weight_decay_shrinks_the_weights_and_progress_shows(capsys):
    data, layers = torch.rand(200, 4).round(), [small(), small()]
    for rbm, decay in zip(layers, (0, 0.5), strict=True):
        rbm.fit(data, batch_size=20, weight_decay=decay)
    assert layers[1].weight.norm() < 0.2 * layers[0].weight.norm()
    assert "100" in capsys.readouterr().err


def test_fit_asks_for_a_tensor_and_its_remedies_work():
    data = torch.rand(20, 4)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data, data), 5)
    for wrong, remedy in (data.numpy(), torch.as_tensor), (loader, lambda each: torch.cat([x for x, _ in each])):
        with pytest.raises(TypeError, match=r"torch\.as_tensor.*torch\.cat"):
            small().fit(wrong)
        assert len(small().fit(remedy(wrong), epochs=1, progress=False)) == 1


def test_a_failed_fit_leaves_the_layer_as_it_was():
    with pytest.raises(ValueError, match='visible="gaussian"'):
        small().fit(torch.randn(10, 4))
    rbm = small(visible="gaussian")
    before = deepcopy(rbm.state_dict())
    with pytest.raises(RuntimeError, match="diverged"):
        rbm.fit(torch.randn(500, 4), lr=50, batch_size=10, progress=False)
    assert_close(rbm.state_dict(), before)
