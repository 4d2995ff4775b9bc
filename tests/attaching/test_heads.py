"""One small model for each shape of head."""

from collections import OrderedDict

import pytest
import timm
import torch
import torchvision
from torch import nn

import mireg
from mireg._utils.nested import tensors
from mireg.attaching.heads import find_heads

TIMM = {
    "test_resnet": ["fc"],
    "test_convnext": ["head.fc"],
    "dla46x_c": ["fc"],
    "cpubone_nano": ["head.classifier.linear"],
    "crossvit_tiny_240": ["head.0", "head.1"],
    "deit_tiny_distilled_patch16_224": ["head", "head_dist"],
    "efficientvim_m1": ["heads.0", "heads.1", "heads.2", "heads.3"],
    "levit_128s": ["head.linear", "head_dist.linear"],
    "repvit_m0_9": ["head.head.l", "head.head_dist.l"],
    "volo_d1_224": ["aux_head", "head"],
}
TORCHVISION = {
    "shufflenet_v2_x0_5": ["fc"],
    "mobilenet_v3_small": ["classifier.3"],
    "squeezenet1_1": ["classifier.1"],
    "googlenet": ["aux1.fc2", "aux2.fc2", "fc"],
}


def trains(model, heads, size):
    assert sorted(mireg.bottlenecks(mireg.attach(model))) == [f"{head}.bottleneck" for head in heads]
    output = model(torch.randn(2, 3, size, size))
    task = sum(tensor.sum() for tensor in tensors(output))
    (task + mireg.InformationPenalty(None, model).penalty(output)).backward()
    for layer in mireg.bottlenecks(model).values():
        assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    if not timm.is_model(name):
        pytest.skip("this timm is older than the model")
    model = timm.create_model(name, num_classes=7)
    trains(model, TIMM[name], model.pretrained_cfg["input_size"][-1])


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    options = {"init_weights": False} if name == "googlenet" else {}
    trains(torchvision.models.get_model(name, num_classes=7, **options), TORCHVISION[name], 64)


def modules(**children):
    return nn.Sequential(OrderedDict(children))


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        (nn.Linear(4, 3), [""]),
        (nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3), nn.LogSoftmax(1)), ["2"]),
        (modules(pre_classifier=nn.Linear(4, 4), classifier=nn.Linear(4, 4)), ["classifier"]),
        (
            modules(body=nn.Linear(4, 4), colour_head=nn.Linear(4, 3), shape_head=nn.Linear(4, 5)),
            ["colour_head", "shape_head"],
        ),
        (modules(head_a=nn.Linear(4, 4), head_b=nn.Linear(4, 4)), ["head_a", "head_b"]),
        (modules(classifier=nn.Linear(4, 3), backbone=nn.Linear(4, 4)), ["classifier"]),
        (modules(fc=nn.Linear(4, 3), backbone=nn.Sequential(nn.Linear(9, 4))), ["fc"]),
        (modules(conv_head=nn.Conv2d(4, 8, 1), fc=nn.Linear(8, 3)), ["fc"]),
        (modules(multihead=nn.MultiheadAttention(4, 1), out=nn.Linear(4, 3)), ["out"]),
        (modules(net=timm.create_model("test_vit", num_classes=3)), ["net.head"]),
        (modules(net=timm.create_model("test_vit", num_classes=0), out=nn.Linear(64, 3)), ["out"]),
    ],
)
def test_users_models(model, heads):
    assert find_heads(model) == heads


def test_a_headless_model_needs_a_site():
    resnet = torchvision.models.resnet18()
    resnet.fc = nn.Identity()
    for model in (
        resnet,
        timm.create_model("test_vit", num_classes=0),
        timm.create_model("efficientvit_m0", num_classes=0),
        timm.create_model("test_resnet", features_only=True),
    ):
        with pytest.raises(ValueError, match="`before=` or `after=`"):
            mireg.attach(model)
    assert mireg.rate(mireg.attach(resnet, after="layer4")(torch.randn(2, 3, 32, 32))).shape == (2,)


@pytest.mark.parametrize("classes", [0, 1000])
def test_a_timm_head_that_was_replaced_by_hand(classes):
    model = timm.create_model("test_resnet", num_classes=classes)
    model.fc = nn.Sequential(nn.Linear(96, 8), nn.ReLU(), nn.Linear(8, 3))
    assert find_heads(model) == ["fc.2"]


def conv(inputs, outputs, kernel=3):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)


def supervised_deeply():
    model = modules(down=conv(3, 8), output_block=nn.Sequential(conv(8, 2, 1)))
    model.deep_supervision_heads = nn.ModuleList([conv(16, 2, 1), conv(32, 2, 1)])
    model.skip_layers = nn.Sequential(model.down)
    return model


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        (
            modules(encoder=conv(3, 8), segmentation_head=nn.Sequential(conv(8, 2), nn.Identity())),
            ["segmentation_head.0"],
        ),
        (
            modules(segmentation_head=conv(8, 2), classification_head=nn.Linear(8, 4)),
            ["segmentation_head", "classification_head"],
        ),
        (supervised_deeply(), ["deep_supervision_heads.0", "deep_supervision_heads.1", "output_block.0"]),
        (modules(body=conv(3, 8), final_1=conv(8, 2, 1), final_2=conv(8, 2, 1)), ["final_2", "final_1"]),
        (nn.Sequential(conv(3, 8), nn.ConvTranspose2d(8, 2, 2, 2), nn.Sigmoid()), ["1"]),
        (nn.Sequential(conv(3, 8), nn.ConvTranspose2d(8, 2, 2, 2), conv(2, 2)), ["1"]),
        (nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 8), nn.ReLU(), nn.MaxPool2d(2)), []),
        (
            modules(body=nn.Linear(4, 8), fc=nn.Linear(8, 3), proj=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 5))),
            ["fc"],
        ),
    ],
)
def test_segmenters_and_contrastive_projections(model, heads):
    assert find_heads(model) == heads


def test_a_head_that_the_model_lists_twice_loads():
    def build():
        model = modules(body=nn.Linear(4, 4), head=nn.Linear(4, 3))
        model.again = nn.ModuleList([model.head])
        return model

    assert list(mireg.bottlenecks(mireg.load(build(), mireg.attach(build()).state_dict()))) == ["head.bottleneck"]
