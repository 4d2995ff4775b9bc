from copy import deepcopy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import mireg
from tests.support import Net, batch, penalty


def hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.network
@pytest.mark.parametrize("kind", ["gaussian", "lognormal"])
def test_pretrained_resnet18_is_unchanged_bit_for_bit(kind):
    stock, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(2, 3, 64, 64)
    model = mireg.attach(deepcopy(stock), kind)
    assert torch.equal(model(x), stock(x))
    assert set(model.state_dict()) > set(stock.state_dict())
    assert model.get_classifier().weight.shape == (1000, 512)
    stock.load_state_dict(mireg.detach(model).state_dict(), strict=True)
    assert hooks(model) == 0 and repr(model) == repr(stock)
    assert [set(vars(module)) for module in model.modules()] == [set(vars(module)) for module in stock.modules()]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_information_dropout_after_every_stage(checkpointing):
    stock, x = timm.create_model("test_resnet", num_classes=3), torch.randn(2, 3, 32, 32)
    model = mireg.attach(deepcopy(stock), "lognormal", after="layer*")
    assert [layer.in_features for layer in mireg.bottlenecks(model).values()] == [32, 48, 192, 96]
    assert torch.equal(model.eval()(x), stock.eval()(x))
    runs = []
    for layer in mireg.bottlenecks(model).values():
        layer.register_forward_hook(lambda layer, *_: runs.append(layer))
    model.train().set_grad_checkpointing(checkpointing)
    loss = penalty(model)(model(x), torch.tensor([0, 1]))
    assert runs == list(mireg.bottlenecks(model).values())
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "site", "size", "width", "dim"),
    [
        ("test_resnet", "global_pool", 32, 96, -1),
        ("test_convnext", "stages.1", 32, 32, 1),
        ("test_vit", "blocks.0", 160, 64, -1),
        ("test_mambaout", "stages.1", 32, 32, -1),
    ],
)
def test_an_example_settles_the_geometry_and_touches_nothing(name, site, size, width, dim):
    model, x = timm.create_model(name), torch.randn(2, 3, size, size)
    before = deepcopy(model.state_dict())
    (layer,) = mireg.bottlenecks(mireg.attach(model, after=site, example_input=x)).values()
    assert (layer.in_features, layer.dim) == (width, dim)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(model.state_dict()[key], value) for key, value in before.items())


def test_containers_do_not_run_the_layer_as_one_of_their_items():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    shared = nn.Tanh()
    stock = nn.Sequential(Residual(nn.Linear(5, 5)), nn.Sequential(nn.Linear(5, 5), shared), shared).eval()
    model, x = mireg.attach(deepcopy(stock), before="0", after=["0", "1"]), batch()[0]
    assert torch.equal(model(x), stock(x))
    assert len(model(x)._mireg_record.record.calls) == 3


def test_a_tuple_output_and_a_keyword_input():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.fc = nn.GRU(5, 6, batch_first=True), nn.Linear(6, 3)

        def forward(self, x):
            return self.fc(input=self.rnn(x)[0][:, -1])

    x = batch(4, 7)[0]
    model = mireg.attach(Recurrent(), before="fc", after="rnn", example_input=x)
    assert [call.shape for call in model(x)._mireg_record.record.calls] == [(4, 7), (4,)]


def test_a_new_layer_takes_the_sites_dtype_device_and_mode(kind):
    layer = mireg.attach(Net().double().eval(), kind).fc.bottleneck
    assert {parameter.dtype for parameter in layer.parameters()} == {torch.float64} and not layer.training
    assert all(tensor.is_meta for tensor in mireg.attach(Net().to("meta"), kind).fc.bottleneck.parameters())


def test_a_frozen_model_trains_its_bottleneck(kind):
    model, (x, y) = mireg.attach(Net().requires_grad_(False), kind), batch()
    penalty(model)(model(x), y).backward()
    assert next(model.fc.bottleneck.parameters()).grad.any() and model.body.weight.grad is None


def test_a_layer_attached_after_the_penalty_was_built_is_charged():
    model, (x, _) = nn.Sequential(mireg.attach(Net())), batch()
    criterion = penalty(model, 1.0)
    mireg.attach(model[0], before="body")
    logits = model(x)
    assert len(logits._mireg_record.record.calls) == 2
    assert_close(criterion.penalty(logits), mireg.rate(logits).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"before": "fcc"}, "Did you mean 'fc'"),
        ({"before": ["body", "fc", "fc"]}, "already a bottleneck before 'fc'"),
        ({"before": []}, "empty"),
        ({"kind": "normal"}, "'gaussian', 'lognormal', 'rbm'"),
        ({"priors": "learned"}, "Unknown option 'priors'.*'prior'"),
        ({"prior": "flat"}, "'marginal'"),
        ({"before": ["body", "fc"], "in_features": 5, "example_input": torch.ones(2, 5)}, "5 features"),
    ],
)
def test_a_failed_attach_leaves_the_model_as_it_was(options, message):
    model = Net()
    before = repr(model), [set(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        mireg.attach(model, **options)
    assert (repr(model), [set(vars(module)) for module in model.modules()]) == before and hooks(model) == 0


def test_sites_that_cannot_work_raise():
    with pytest.raises(ValueError, match="already a bottleneck"):
        mireg.attach(mireg.attach(Net()))
    with pytest.raises(ValueError, match="never calls"):
        mireg.attach(nn.TransformerEncoderLayer(4, 1), before="self_attn.out_proj")
    with pytest.raises(ValueError, match=r"'layers\.\*'"):
        mireg.attach(nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(2, 2)])}), after="layers")
    with pytest.raises(ValueError, match="example_input"):
        mireg.attach(nn.Sequential(nn.ReLU()), after="0")
    with pytest.raises(ValueError, match="Attach, then compile"):
        mireg.attach(torch.compile(Net()))
    unused = Net()
    unused.spare = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="No tensor passed before 'spare'"):
        mireg.attach(unused, before="spare", example_input=batch()[0])


def test_a_skipped_or_replaced_timm_head_raises():
    model, x = mireg.attach(timm.create_model("test_resnet", num_classes=3)), torch.randn(2, 3, 32, 32)
    criterion = penalty(model)
    features = model.forward_features(x)
    assert criterion.penalty(model.forward_head(features)) > 0
    with pytest.raises(RuntimeError, match="no bottleneck ran"):
        criterion.penalty(model.forward_head(features, pre_logits=True))
    model.reset_classifier(5)
    with pytest.raises(RuntimeError, match="no bottleneck ran"):
        criterion.penalty(model(x))


def test_a_container_that_ends_in_an_activation_declares_its_width():
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.ReLU()))
    (layer,) = mireg.bottlenecks(mireg.attach(model, after="0")).values()
    assert (layer.in_features, layer.dim) == (5, 1)
