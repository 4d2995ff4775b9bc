"""What every layer promises, in each form and with each prior."""

import math
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Laplace, Normal, kl_divergence
from torch.testing import assert_close

import mireg
from tests.support import FAMILIES, LaplaceBottleneck, Net, agree, attached, batch, penalty


@pytest.fixture(params=[None, 4], ids=["same-width", "latent"])
def latent(request):
    return request.param


@pytest.fixture
def layer(kind, latent, prior):
    layer = FAMILIES[kind](6, latent, prior=prior)
    if prior == "learned":
        nn.init.normal_(layer.prior.bias, std=0.3)
    mireg.rate(layer(features(32, 0)))
    return layer.eval()


def features(size, seed, scale=1.0):
    """Signed, with exact zeros."""
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return scale * x * (x.abs() > 0.3)


@given(size=st.integers(1, 5), seed=st.integers(0, 999), scale=st.sampled_from([0.01, 1.0, 3.0]))
def test_rate_matches_torch_distributions(layer, size, seed, scale):
    x = features(size, seed, scale)
    expected = kl_divergence(layer.posterior(x), layer.prior().expand((size, layer.out_features))).sum(1)
    assert_close(mireg.rate(layer(x)), expected, rtol=1e-4, atol=1e-4)


def test_rate_matches_monte_carlo_on_the_layers_own_samples(layer):
    x = features(1, 1).expand(20000, 6)
    with mireg.sampling(layer), torch.no_grad():
        u = layer(x)
        ratios = (layer.posterior(x).log_prob(u) - layer.prior().log_prob(u)).sum(1)
    assert abs(ratios.mean() - mireg.rate(u)[0]) < 4 * ratios.std() / 20000**0.5 + 1e-4


def test_gradients_of_first_and_second_order(layer):
    layer = layer.double()
    names, values = zip(*((n, p) for n, p in layer.named_parameters() if p.requires_grad), strict=True)
    x = (torch.rand(2, 6, dtype=torch.float64) + 0.5) * torch.tensor([1, -1] * 3)

    def rate(x, *values):
        return mireg.rate(torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x))

    inputs = x.requires_grad_(), *values
    assert torch.autograd.gradcheck(rate, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(rate, inputs, fast_mode=True)


@pytest.mark.parametrize("kind", ["gaussian", "lognormal"])
def test_gradients_of_a_sample(kind, latent):
    layer, x = FAMILIES[kind](6, latent, prior="standard").double(), features(3, 0).double().requires_grad_()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)

    def sample(x):
        torch.manual_seed(0)
        return layer(x)

    assert torch.autograd.gradcheck(sample, x) and torch.autograd.gradgradcheck(sample, x)
    rows = torch.func.vmap(torch.func.grad(lambda row: sample(row[None]).sum()), randomness="same")(x)
    assert_close(rows, torch.cat([torch.autograd.grad(sample(row).sum(), row)[0] for row in x.split(1)]))


def test_training_step_matches_the_oracle(kind, latent, prior):
    model, (x, y) = attached(kind, latent_features=latent, prior=prior), batch()
    agree(model, lambda: penalty(model)(model(x), y), lambda oracle: oracle.loss(x, y))


def test_per_example_gradients_with_vmap(kind, latent):
    layer, x = mireg.track(FAMILIES[kind](6, latent, prior="standard").eval()), torch.randn(3, 6)
    rows = torch.func.vmap(torch.func.grad(lambda row: mireg.rate(layer(row[None])).sum()))(x)
    assert_close(rows, torch.autograd.grad(mireg.rate(layer(x.requires_grad_())).sum(), x)[0])


def test_layouts_agree(kind, latent):
    last, first = (FAMILIES[kind](6, latent, dim=dim, prior="standard").eval() for dim in (-1, 1))
    first.load_state_dict(last.state_dict())
    x = torch.randn(2, 3, 4, 6)
    out = last(x)
    for nchw in x.movedim(-1, 1).contiguous(), x.movedim(-1, 1):  # The second is channels-last in memory.
        assert_close(first(nchw), out.movedim(-1, 1))
        assert_close(mireg.rate(first(nchw)), mireg.rate(out))
        assert first(nchw).is_contiguous() == nchw.is_contiguous()
    assert_close(mireg.rate(last(x.flatten(1, 2))), mireg.rate(out))
    assert_close(mireg.rate(last(x.flatten(0, 2))).view(2, 12).sum(1), mireg.rate(out))


def test_twice_the_positions_is_twice_the_rate_and_repeats_change_nothing(kind, latent, prior):
    layer, x = FAMILIES[kind](6, latent, prior=prior).eval(), torch.randn(3, 2, 6)
    rate = mireg.rate(layer(x))
    assert_close(mireg.rate(layer(x.repeat(1, 2, 1))), 2 * rate, rtol=1e-4, atol=1e-4)
    assert_close(mireg.rate(layer(x.repeat(2, 1, 1))), rate.repeat(2), rtol=1e-4, atol=1e-4)


def test_twice_the_units_is_twice_the_rate(kind):
    x, layers = torch.randn(3, 6), [FAMILIES[kind](width, prior="standard") for width in (6, 12)]
    for layer in layers:
        for name, parameter in layer.named_parameters():
            nn.init.constant_(parameter, 0.5 if name == "hidden_bias" else 0.0)
    assert_close(mireg.rate(layers[1](x.repeat(1, 2))), 2 * mireg.rate(layers[0](x)))


def test_a_lone_example_has_a_rate_and_an_empty_batch_has_none(kind, latent, prior):
    layer = FAMILIES[kind](6, latent, prior=prior)
    assert mireg.rate(layer(torch.empty(0, 6))).shape == (0,)
    for _ in range(30):
        assert 0 < mireg.rate(layer(torch.randn(1, 6))).item() < torch.inf


@pytest.mark.parametrize("fill", ["zeros", "constant", "huge", "tiny"])
def test_extreme_inputs_stay_finite(kind, latent, prior, fill):
    layer, signs = FAMILIES[kind](6, latent, prior=prior), torch.randn(4, 6).sign()
    x = {"zeros": 0 * signs, "constant": 0 * signs + 3, "huge": 1e4 * signs, "tiny": 1e-30 * signs}[fill]
    x.requires_grad_()
    for _ in range(3):
        out = layer(x)
        rate = mireg.rate(out)
        (rate.sum() + out.sum()).backward()
        assert rate.min() > -1e-3
        assert all(t.isfinite().all() for t in (out, rate, x.grad, *layer.buffers()))
        assert all(p.grad.isfinite().all() for p in layer.parameters() if p.requires_grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_layer_keeps_a_wide_rate(kind, latent, dtype):
    layer = FAMILIES[kind](6, latent, prior="standard").to(dtype).eval()
    x = (300 + torch.randn(4, 6)).to(dtype)
    out, rate = layer(x), mireg.rate(layer(x))
    assert (out.dtype, rate.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    assert_close(rate.double(), mireg.rate(layer.double()(x.double())), rtol=0.02, atol=0.02)


def test_running_moments_survive_half():
    layer = mireg.GaussianBottleneck(6).half()
    for _ in range(40):
        mireg.rate(layer((1e4 * torch.randn(64, 6).clamp(-2, 2)).half()))
    assert layer.prior.moments.dtype == torch.float32
    assert (layer.prior().stddev > 8e3).all()


def test_nan_is_not_hidden_and_does_not_poison_the_prior(layer):
    x = torch.randn(3, 6)
    x[0, 0] = torch.nan
    for training in True, False:
        out = layer.train(training)(x)
        assert out[0].isnan().any() and mireg.rate(out)[0].isnan()
    assert mireg.rate(layer(torch.randn(3, 6))).isfinite().all()


def test_marginal_prior_approaches_the_moments_of_the_samples(kind):
    layer, x = FAMILIES[kind](6), 3 + torch.randn(4000, 6).clamp(-2, 2)
    for _ in range(80):
        mireg.rate(u := layer(x))
    prior, u = layer.prior(), u.detach()
    if kind == "rbm":
        assert_close(prior.probs, u.mean(0), atol=0.03, rtol=0)
    else:
        u = u.log() if kind == "lognormal" else u
        assert_close((prior.loc, prior.scale), (u.mean(0), u.std(0)), atol=0.01, rtol=0.06)


@pytest.mark.parametrize("kind", ["gaussian", "lognormal"])
def test_same_width_layers_are_centred_scale_free_and_the_identity_in_eval(kind):
    layer, x = FAMILIES[kind](6), features(8, 0)
    assert_close(layer(x.repeat(4000, 1)).view(4000, 8, 6).mean(0), x, atol=0.08, rtol=0)
    layer.eval()
    assert torch.equal(layer(x), x)
    for scale in 1e-3, 5e7:
        assert_close(mireg.rate(layer(scale * x)), mireg.rate(layer(x)), rtol=0.05, atol=0.05)


def test_an_in_place_activation_after_the_layer_changes_no_rate(layer):
    x = torch.randn(3, 6)
    with torch.no_grad():
        assert_close(mireg.rate(layer(x.clone()).relu_()), mireg.rate(layer(x)))


def test_bad_arguments(kind):
    with pytest.raises(ValueError, match=r"6 features on axis -1, got shape \(2, 5\)"):
        FAMILIES[kind](6)(torch.randn(2, 5))
    with pytest.raises(ValueError, match="'standard', 'learned', 'marginal'"):
        FAMILIES[kind](6, prior="flat")
    with pytest.raises(ValueError, match="latent_features"):
        FAMILIES[kind](6, 0)
    with pytest.raises(ValueError, match="batch axis"):
        FAMILIES[kind](6, dim=0)


def test_a_users_own_layer_works_everywhere():
    model, (x, y) = attached(LaplaceBottleneck), batch(20)
    agree(model, lambda: penalty(model)(model(x), y), lambda oracle: oracle.loss(x, y))
    metric = mireg.MutualInformation()
    assert_close(metric(model(x), y), mireg.predict(model, x).rate.mean())
    assert mireg.measure(model, [x]).rate.value == pytest.approx(metric.compute().item())
    with pytest.raises(ValueError, match='Use "kl"'):
        mireg.MutualInformation("marginal").update(model(x))
    expected = model.eval()(x)
    assert torch.equal(mireg.detach(model)(x), expected)


def test_overriding_a_built_in_posterior_takes_effect():
    class Fixed(mireg.GaussianBottleneck):
        def posterior(self, x):
            return Normal(super().posterior(x).loc, 1.0)

    x = torch.randn(3, 6)
    assert_close(mireg.rate(Fixed(6, prior="standard")(x)), x.square().sum(1) / 2)


class Mixin:
    def posterior(self, x):
        return super().posterior(2 * x)


@pytest.mark.parametrize("how", ["override", "mixin", "plain distribution"])
def test_a_subclass_trains_as_the_built_in_layer_does(kind, latent, how):
    class Override(FAMILIES[kind]):
        def posterior(self, x):
            q = super().posterior(2 * x)
            return q.expand(q.batch_shape) if how == "plain distribution" and latent else q

    subclass = type("Mixed", (Mixin, FAMILIES[kind]), {}) if how == "mixin" else Override
    stock, ours = FAMILIES[kind](6, latent), subclass(6, latent)
    ours.load_state_dict(stock.state_dict())
    for _ in range(30):
        x = 20 + torch.randn(16, 6)
        assert_close(mireg.rate(ours(x)), mireg.rate(stock(2 * x)), rtol=1e-3, atol=1e-3)
    assert ours.prior.batches == 30


def test_a_marginal_prior_refuses_a_posterior_of_another_family():
    class Other(mireg.GaussianBottleneck):
        def posterior(self, x):
            return Laplace(x, 1.0)

    x = torch.randn(3, 6)
    with pytest.raises(TypeError, match='prior="learned"'):
        Other(6)(x)
    assert_close(mireg.rate(Other(6, prior="learned")(x)), kl_divergence(Laplace(x, 1.0), Normal(0.0, 1.0)).sum(1))


@pytest.mark.parametrize("layout", ["rows", "NCHW", "channels-last", "tokens"])
def test_the_hand_written_backward_matches_autograd_on_a_batch_with_faint_positions(kind, latent, layout):
    shape = {"rows": (2048, 24), "tokens": (32, 64, 24)}.get(layout, (32, 24, 8, 8))
    layer = FAMILIES[kind](24, latent and 20, dim=1 if len(shape) == 4 else -1).double()
    x = torch.randn(shape, dtype=torch.float64).where(torch.rand(shape) > 0.2, 0)
    x = x.contiguous(memory_format=torch.channels_last) if layout == "channels-last" else x
    mireg.rate(layer(x))
    x[:3] *= 1e-3
    code = layer(x.requires_grad_())
    loss = mireg.rate(code) @ torch.rand(len(x), dtype=torch.float64) + (code.relu_() * torch.randn_like(code)).sum()
    leaves = [x, *(weight for weight in layer.parameters() if weight.requires_grad)]
    by_hand = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert_close(by_hand, torch.autograd.grad(loss, leaves, create_graph=True), rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize("first", ["nan", "ignored"])
def test_a_bad_first_batch_leaves_the_prior_as_if_it_had_not_come(kind, first):
    model, (x, y) = mireg.attach(Net(), kind), batch(16)
    fresh = deepcopy(model)
    penalty(model)(model(x * torch.nan if first == "nan" else x), y * 0 - 100 * (first == "ignored"))
    for _ in range(3):
        assert_close(mireg.rate(model(x)), mireg.rate(fresh(x)))


def test_a_new_marginal_prior_is_not_fitted_to_the_batch_that_it_scores(kind, latent):
    layer, x = FAMILIES[kind](6, latent).eval(), torch.randn(5, 6) * torch.logspace(-2, 2, 5)[:, None]
    assert_close(mireg.rate(layer(x)), torch.cat([mireg.rate(layer(row[None])) for row in x]), rtol=1e-4, atol=1e-4)


def test_the_first_rate_bounds_the_kl_to_a_mixture_of_scales():
    layer, x = mireg.GaussianBottleneck(6).double().eval(), 50 * torch.randn(1, 6, dtype=torch.float64)
    log_variances = torch.arange(-100, 100, 6**-0.5, dtype=torch.float64)
    posterior = layer.posterior(x)
    u = posterior.sample((5000,))
    components = Normal(0.0, (log_variances / 2).exp()[:, None]).log_prob(u).sum(-1)
    kl = (posterior.log_prob(u).sum(-1)[:, 0] - components.logsumexp(1)).mean() + math.log(len(log_variances))
    assert kl < mireg.rate(layer(x)) < kl + 3
