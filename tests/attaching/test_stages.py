from copy import deepcopy

import pytest
import timm
import torch
import torchvision
import transformers as hf
from torch import nn

import mireg
from mireg._utils.nested import logits_of

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 9}
IDS = torch.ones(2, 5, dtype=torch.long)


def images(size):
    return torch.randn(2, 3, size, size)


def plain_cnn():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.Flatten(), nn.Linear(96, 7), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(7, 3))


def encoder():
    blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
    return nn.Sequential(nn.Embedding(9, 8), blocks, nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("build", "x", "widths"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(2, 4), [4, 8]),
        (plain_cnn, images(8), [4, 96, 7]),
        (encoder, IDS, [8, 8, 8]),
        (lambda: timm.create_model("test_resnet"), images(32), [32, 48, 192, 96, 96]),
        (lambda: timm.create_model("test_convnext"), images(32), [24, 32, 48, 64, 64]),
        (lambda: timm.create_model("test_vit", img_size=32), images(32), [64] * 7),
        (lambda: timm.create_model("test_efficientnet", in_chans=1), images(32)[:, :1], [24, 32, 48, 64, 256]),
        (
            lambda: timm.create_model("swin_tiny_patch4_window7_224", embed_dim=24, depths=(1, 1), num_heads=(1, 1)),
            images(224),
            [24, 48, 48],
        ),
        (torchvision.models.resnet18, images(32), [64, 128, 256, 512, 512]),
        (lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL)), IDS, [16] * 3),
        (lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**SMALL, pad_token_id=0)), IDS, [16] * 3),
        (lambda: hf.GPT2ForSequenceClassification(hf.GPT2Config(**SMALL, pad_token_id=0)), IDS, [16] * 3),
    ],
)
def test_deep_finds_the_stages_and_keeps_the_function(build, x, widths):
    stock = build().eval()
    model = mireg.attach(deepcopy(stock), deep=True)
    layers = mireg.bottlenecks(model).values()
    assert [layer.in_features for layer in layers] == widths
    torch.testing.assert_close(logits_of(model(x)), logits_of(stock(x)))
    mireg.rate(model.train()(x)).sum().backward()
    assert all(layer.noise.bias.grad.any() for layer in layers)
    assert list(mireg.bottlenecks(mireg.load(stock, model.state_dict()))) == list(mireg.bottlenecks(model))


def test_a_pretrained_stem_is_left_alone_and_inner_sites_start_quietly():
    model = mireg.attach(timm.create_model("test_resnet"), deep=True)
    layers = mireg.bottlenecks(model)
    assert [name.split(".")[0] for name in layers] == ["layer1", "layer2", "layer3", "layer4", "fc"]
    *inner, head = (layer.noise.bias.exp().mean() for layer in layers.values())
    assert max(inner) < head / 2


@pytest.mark.parametrize(("name", "sites"), [("squeezenet1_1", 9), ("shufflenet_v2_x0_5", 4), ("convnext_tiny", 5)])
def test_stages_that_concatenate_or_mix_convolutions_with_linear_layers(name, sites):
    model, x = torchvision.models.get_model(name).eval(), torch.randn(2, 3, 64, 64)
    expected = model(x)
    assert len(mireg.bottlenecks(mireg.attach(model, deep=True))) == sites
    assert torch.equal(model(x), expected)


def test_a_transformer_encoder_with_padding_evaluates():
    class Padded(nn.Sequential):
        def forward(self, ids):
            return self[2](self[1](self[0](ids), src_key_padding_mask=ids == 0)[:, 0])

    stock, ids = Padded(*encoder()).eval(), torch.tensor([[1, 2, 3], [4, 0, 0]])
    model = mireg.attach(deepcopy(stock), deep=True)
    with torch.no_grad():
        torch.testing.assert_close(model(ids), stock(ids))
        assert mireg.rate(model(ids), mask=ids > 0).shape == (2,)
    assert mireg.detach(model)[1].use_nested_tensor


def test_no_layer_goes_where_it_would_never_run():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.unused, self.fc = nn.MultiheadAttention(4, 1), nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.fc(self.attention(x, x, x)[0])

    assert list(mireg.bottlenecks(mireg.attach(Own(), deep=True))) == ["unused.bottleneck", "fc.bottleneck"]
    model = mireg.attach(Own(), deep=True, example_input=torch.randn(5, 2, 4))
    assert list(mireg.bottlenecks(model)) == ["fc.bottleneck"]


def test_a_block_that_concatenates_gets_its_true_width():
    class Dense(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(width, 2, 1), nn.Conv2d(2, 2, 1))

        def forward(self, x):
            return torch.cat([x, self.layers(x)], 1)

    model = mireg.attach(nn.Sequential(Dense(3), Dense(5), nn.Conv2d(7, 2, 1)), deep=True)
    assert [layer.in_features for layer in mireg.bottlenecks(model).values()] == [5, 7, 7]


def test_a_timm_model_on_the_meta_device():
    with torch.device("meta"):
        assert len(mireg.bottlenecks(mireg.attach(timm.create_model("test_resnet"), deep=True))) == 5


@pytest.mark.parametrize("criterion_first", [False, True])
def test_a_layer_that_a_conversion_cut_off_is_refused_and_the_remedy_works(criterion_first):
    def build():
        return timm.models.DenseNet(growth_rate=4, block_config=(1, 1))

    model, y = mireg.attach(build(), deep=True), torch.zeros(2, dtype=torch.long)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model)
    timm.layers.convert_sync_batchnorm(model)
    with pytest.raises(ValueError, match="attach afterwards"):
        (criterion if criterion_first else mireg.InformationPenalty(nn.CrossEntropyLoss(), model))(model(images(32)), y)
    model = mireg.attach(timm.layers.convert_sync_batchnorm(build()), deep=True)
    mireg.InformationPenalty(nn.CrossEntropyLoss(), model)(model(images(32)), y).backward()
    assert all(layer.noise.bias.grad.any() for layer in mireg.bottlenecks(model).values())
