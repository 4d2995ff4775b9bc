"""Ordinary loops, written as people write them. Each runs on the stock model, and then after the three lines."""

import math
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import mireg

GENERATOR = torch.Generator().manual_seed(0)
Y, Y_VAL = torch.randint(4, (2, 32), generator=GENERATOR)
X, X_VAL = (2 * F.one_hot(y, 6) + 0.5 * torch.randn(32, 6, generator=GENERATOR) for y in (Y, Y_VAL))
LOOPS = {}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
        self.aux_head = nn.Linear(16, 4)
        self.head = nn.Linear(16, 4)

    def forward(self, x, everything=False):
        features = self.body(x)
        logits, aux = self.head(features), self.aux_head(features)
        return (logits, aux, features) if everything else logits


def loop(function=None, *, loss=F.cross_entropy, validates=lambda model, x: model(x)):
    """Register a function from the model, the criterion and a batch to the loss."""

    def register(function):
        LOOPS[function.__name__] = function, loss, validates
        return function

    return register if function is None else register(function)


def soft_divergence(first, second):
    return F.kl_div(first.log_softmax(1), second.softmax(1), reduction="batchmean")


TEACHER = nn.Linear(6, 4).requires_grad_(False)


@loop(validates=lambda model, x: (model(x) + TEACHER(x)) / 2)
def distillation(model, criterion, x, y):
    logits = model(x)
    return 0.9 * criterion(logits, y) + 0.1 * soft_divergence(logits / 2, TEACHER(x) / 2)


@loop
def r_drop(model, criterion, x, y):
    first, second = model(x), model(x)
    return (criterion(first, y) + criterion(second, y)) / 2 + soft_divergence(first, second)


@loop
def sam(model, criterion, x, y):
    weights = list(model.parameters())
    steps = torch.autograd.grad(criterion(model(x), y), weights, materialize_grads=True)
    moved = {name: weight + 0.01 * step for (name, weight), step in zip(model.named_parameters(), steps, strict=True)}
    return criterion(functional_call(model, moved, x), y)


@loop
def adversarial_training(model, criterion, x, y):
    x = x.clone().requires_grad_()
    criterion(model.eval()(x), y).backward()
    model.train().zero_grad()
    return criterion(model((x + 0.1 * x.grad.sign()).detach()), y)


@loop
def gradient_penalty(model, criterion, x, y):
    x = x.clone().requires_grad_()
    loss = criterion(model(x), y)
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


@loop
def jacobian_penalty(model, criterion, x, y):
    x = x.clone().requires_grad_()
    logits = model(x)
    seeds = torch.eye(4)[:, None].expand(4, len(x), 4)
    jacobian = torch.autograd.grad(logits, x, seeds, create_graph=True, is_grads_batched=True)[0]
    return criterion(logits, y) + 0.01 * jacobian.square().mean()


@loop(validates=lambda model, x: torch.stack([model(x), model(x + 0.01)]).softmax(-1).mean(0).log())
def augmentation_at_test_time(model, criterion, x, y):
    return criterion(torch.cat([model(x), model(x + 0.01)]), y.repeat(2))


@loop
def pseudo_labels(model, criterion, x, y):
    teacher = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True).eval()
    teacher.update_parameters(model)
    confidence, labels = teacher(x[16:]).softmax(1).max(1)
    logits, chosen = model(x), confidence >= confidence.median()
    return criterion(logits[:16], y[:16]) + 0.1 * criterion(logits[16:][chosen], labels[chosen])


def averaged(model, x):
    average = AveragedModel(model)
    average.update_parameters(model)
    return average(x)


@loop(validates=averaged)
def swa(model, criterion, x, y):
    return criterion(model(x), y)


@loop(validates=lambda model, x: deepcopy(model)(x).float())
def best_model_copy(model, criterion, x, y):
    return criterion(model(x), y)


def soup(model, x):
    states, mixed = [deepcopy(model.state_dict()) for _ in range(3)], deepcopy(model)
    mixed.load_state_dict({key: sum(state[key] for state in states) / 3 for key in states[0]})
    return mixed(x)


@loop(validates=soup)
def model_soup(model, criterion, x, y):
    return criterion(model(x), y)


@loop
def contrastive_and_cross_entropy(model, criterion, x, y):
    logits, _, features = model(x, everything=True)
    similarity = F.normalize(features) @ F.normalize(features).T
    return criterion(logits, y) + 0.1 * F.binary_cross_entropy_with_logits(similarity, (y == y[:, None]).float())


def focal_loss(logits, y):
    losses = F.cross_entropy(logits, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def dice_loss(logits, y):
    probs, one_hot = logits.softmax(1), F.one_hot(y, 4)
    return (1 - 2 * (probs * one_hot).sum(0) / (probs + one_hot).sum(0)).mean()


def crf_loss(logits, y, mask=None):
    """Each eight rows are a chain, whose transitions favour a change of label."""
    scores, y, transitions = logits.reshape(-1, 8, 4), y.view(-1, 8), -0.1 * torch.eye(4)
    paths = scores[:, 0]
    for step in range(1, 8):
        paths = (paths[:, :, None] + transitions).logsumexp(1) + scores[:, step]
    gold = scores.gather(2, y[..., None]).sum((1, 2)) + transitions[y[:, :-1], y[:, 1:]].sum(1)
    return (paths.logsumexp(1) - gold).mean()


def ctc_loss(logits, y):
    log_probs = F.pad(logits, (1, 0), value=-5).log_softmax(1)[None]
    ones = torch.ones_like(y)
    return F.ctc_loss(log_probs, y[:, None] + 1, ones, ones)


@loop(loss=focal_loss)
def focal(model, criterion, x, y):
    return criterion(model(x), y)


@loop(loss=dice_loss)
def dice(model, criterion, x, y):
    return criterion(model(x), y)


@loop(loss=crf_loss)
def crf(model, criterion, x, y):
    return criterion(model(x.view(4, 8, 6)), y, mask=torch.ones(4, 8, dtype=torch.bool))


@loop(loss=ctc_loss)
def ctc(model, criterion, x, y):
    return criterion(model(x), y)


@loop(validates=lambda model, x: model(x) / 2 + 1)
def logit_adjustment(model, criterion, x, y):
    return criterion(model(x) + y.bincount().log(), y)


@loop(validates=lambda model, x: 8 * F.normalize(model(x)) @ torch.eye(4).T)
def arcface(model, criterion, x, y):
    angles = (F.normalize(model(x)) @ torch.eye(4).T).clamp(-0.999, 0.999).acos()
    return criterion(8 * (angles + 0.2 * F.one_hot(y, 4)).cos(), y)


@loop
def cosface(model, criterion, x, y):
    cosines = F.normalize(model(x))
    cosines[torch.arange(len(y)), y] -= 0.2
    return criterion(8 * cosines, y)


@loop(validates=lambda model, x: F.pad(model(x), (0, 1), value=-math.inf))
def masked_classes(model, criterion, x, y):
    logits = model(x)
    logits[y < 2, 3] = -math.inf
    return criterion(logits, y)


@loop
def deep_supervision(model, criterion, x, y):
    logits, aux, _ = model(x, everything=True)
    return criterion(logits, y) + 0.4 * criterion(aux, y)


@loop
def cutmix(model, criterion, x, y):
    logits = model(torch.cat([x[:, :5], x.flip(0)[:, 5:]], 1))
    return 5 / 6 * criterion(logits, y) + 1 / 6 * criterion(logits, y.flip(0))


@loop
def several_tasks(model, criterion, x, y):
    logits = model(x)
    return (criterion(logits, y) + criterion(logits[:, :2] - logits[:, 2:], y % 2)) / 2


@loop
def per_example_gradients(model, criterion, x, y):
    def loss(weights, x, y):
        return criterion(functional_call(model, weights, x[None]) / 2, y[None])

    weights = dict(model.named_parameters())
    rows = vmap(grad(loss), (None, 0, 0), randomness="different")({k: v.detach() for k, v in weights.items()}, x, y)
    return sum((rows[name].clamp(-1, 1).mean(0) * weight).sum() for name, weight in weights.items())


@loop
def maml(model, criterion, x, y):
    weights = dict(model.named_parameters())
    steps = torch.autograd.grad(
        criterion(model(x[:16]), y[:16]), weights.values(), create_graph=True, materialize_grads=True
    )
    adapted = {name: weight - 0.1 * step for (name, weight), step in zip(weights.items(), steps, strict=True)}
    return criterion(functional_call(model, adapted, x[16:]), y[16:])


@loop
def attribution_hooks(model, criterion, x, y):
    slopes = []
    with model.body.register_full_backward_hook(lambda module, _, outputs: slopes.append(outputs[0])):
        model.eval()(x.clone().requires_grad_())[:, 0].sum().backward()
    model.train().zero_grad()
    assert slopes[0].any()
    with model.head.register_full_backward_hook(lambda *_: None):
        return criterion(model(x), y)


@loop
def frozen_backbone(model, criterion, x, y):
    model.body.requires_grad_(False).eval()
    with torch.no_grad():
        features = model.body(x)
    return criterion(model.head(features), y)


@loop
def linear_probe(model, criterion, x, y):
    criterion(nn.Linear(16, 4)(model.eval()(x, everything=True)[2].detach()), y).backward()
    return criterion(model.train()(x), y)


@loop(validates=lambda model, x: model(x)[torch.ones(len(x), dtype=torch.bool)])
def node_classification(model, criterion, x, y):
    neighbours, is_training = (y == y[:, None]).float(), torch.arange(len(y)) % 4 > 0
    logits = F.normalize(neighbours, 1) @ model(x)
    return criterion(logits[is_training], y[is_training])


def build(setting, loss):
    torch.manual_seed(0)
    model = Model()
    if setting == "stock":
        return model, loss
    mireg.attach(model, deep=setting == "deep")
    return model, mireg.InformationPenalty(
        loss, model, {"default": None, "fixed": 1e-3, "deep": mireg.AutoBeta()}[setting]
    )


def validate(model, criterion, loss, validates):
    with torch.no_grad():
        logits = validates(model.eval(), X_VAL)
        value = criterion(logits, Y_VAL)
    assert torch.equal(value, loss(logits, Y_VAL))
    getattr(criterion, "step", float)(value)
    return (logits.argmax(1) == Y_VAL).float().mean()


SETTINGS = "stock", "default", "fixed", "deep"


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_runs_unchanged(name, setting):
    step, loss, validates = LOOPS[name]
    model, criterion = build(setting, loss)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(3):
        for _ in range(4):
            value = step(model.train(), criterion, X, Y)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        accuracy = validate(model, criterion, loss, validates)
    assert accuracy > 0.8
    assert setting == "stock" or model.head.bottleneck.noise.bias.grad.any()


@pytest.mark.parametrize("setting", SETTINGS)
def test_lbfgs(setting):
    model, criterion = build(setting, F.cross_entropy)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = criterion(model(X), Y)
        loss.backward()
        return loss

    optimizer.step(closure)
    assert validate(model, criterion, F.cross_entropy, lambda model, x: model(x)) > 0.8


@pytest.mark.parametrize("setting", SETTINGS)
def test_federated_averaging(setting):
    server, criterion = build(setting, F.cross_entropy)
    for _ in range(3):
        start, states = deepcopy(server.state_dict()), []
        for x, y in zip(X.chunk(3), Y.chunk(3), strict=True):
            server.load_state_dict(start)
            optimizer = torch.optim.SGD(server.train().parameters(), 0.5)
            for _ in range(4):
                optimizer.zero_grad()
                criterion(server(x), y).backward()
                optimizer.step()
            states.append(deepcopy(server.state_dict()))
        server.load_state_dict({key: torch.stack([state[key] for state in states]).mean(0) for key in start})
        accuracy = validate(server, criterion, F.cross_entropy, lambda model, x: model(x))
    assert accuracy > 0.8
