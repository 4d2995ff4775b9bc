"""The loss against its formula, and the estimate against noise that is known."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import mireg

CLASSES = 6


def uniform(y):
    return y.where(torch.rand(len(y)) > 0.3, (y + torch.randint_like(y, 1, CLASSES)) % CLASSES)


def pairs(y):
    return y.where((torch.rand(len(y)) > 0.35) | (y > 2), torch.tensor([1, 0, 5, 3, 4, 5])[y])


def run(corrupt, validation_is_right=False, spread=1.0, loss=None, width=128, size=1500):
    """Train on clusters. Return the model, the criterion, the training data, and the test accuracy and NLL."""
    torch.manual_seed(0)
    centres = 0.8 * torch.randn(CLASSES, 24)
    labels = [torch.randint(CLASSES, (each,)) for each in (size, 600, 2000)]
    x, x_val, x_test = (centres[y] + spread * torch.randn(len(y), 24) for y in labels)
    given, y_val = corrupt(labels[0]), labels[1] if validation_is_right else corrupt(labels[1])
    model = mireg.attach(nn.Sequential(nn.Linear(24, width), nn.ReLU(), nn.Linear(width, CLASSES)), deep=True)
    criterion = mireg.InformationPenalty(loss or mireg.NoisyLabelLoss(CLASSES), model, mireg.AutoBeta())
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
    for _ in range(15):
        for rows in torch.randperm(size).split(64):
            optimizer.zero_grad()
            criterion(model.train()(x[rows]), given[rows]).backward()
            optimizer.step()
        decay.step()
        with torch.no_grad():
            criterion.step(criterion(model.eval()(x_val), y_val))
    with torch.no_grad():
        logits = model(x_test)
    scores = (logits.argmax(1) == labels[2]).float().mean(), F.cross_entropy(logits, labels[2])
    return model, criterion, (x, given, labels[0]), scores


@pytest.mark.parametrize(("corrupt", "validation_is_right"), [(uniform, False), (uniform, True), (pairs, False)])
def test_it_learns_the_noise_and_finds_the_wrong_labels(corrupt, validation_is_right):
    model, criterion, (x, given, truth), (accuracy, nll) = run(corrupt, validation_is_right)
    wrong = given != truth
    assert criterion.error_rate == pytest.approx(wrong.float().mean().item(), abs=0.05)
    counted = F.normalize(F.one_hot(truth).T.float() @ F.one_hot(given).float(), 1)
    assert (criterion.confusions - counted).abs().mean() < 0.02
    plain_accuracy, plain_nll = run(corrupt, validation_is_right, loss=nn.CrossEntropyLoss())[3]
    assert accuracy >= plain_accuracy - 0.005 and nll < 0.5 * plain_nll
    errors = mireg.label_errors(model, DataLoader(TensorDataset(x, given), 100), criterion, progress=False)
    assert average_precision_score(wrong, errors.probability) > 0.95 and torch.equal(errors.given, given)
    assert (errors.suggested == truth).float().mean() > 0.95 and wrong[errors.suspects()].float().mean() > 0.9


@pytest.mark.parametrize("classes", [2, 10])
def test_a_model_that_has_learnt_nothing_is_no_sign_of_wrong_labels(classes):
    """A high estimate would take away the gradient that the model needs to start."""
    loss = mireg.NoisyLabelLoss(classes)
    for _ in range(100):
        loss(0.01 * torch.randn(64, classes, requires_grad=True), torch.randint(classes, (64,))).backward()
    assert loss.error_rate < 0.25 and loss.explained_share(1.0) < 0.01


def test_right_validation_labels_may_hide_a_pair_but_it_still_beats_cross_entropy():
    _, criterion, (_, given, truth), (accuracy, nll) = run(pairs, validation_is_right=True)
    plain_accuracy, plain_nll = run(pairs, validation_is_right=True, loss=nn.CrossEntropyLoss())[3]
    assert criterion.error_rate == pytest.approx((given != truth).float().mean().item(), abs=0.05)
    assert accuracy > plain_accuracy and nll < 0.9 * plain_nll


@pytest.mark.parametrize(
    "options", [{"spread": 2.0}, {"spread": 2.0, "width": 4, "size": 4000}], ids=["overfits", "underfits"]
)
def test_it_costs_little_on_right_labels(options):
    _, criterion, _, (accuracy, nll) = run(lambda y: y, **options)
    plain_accuracy, plain_nll = run(lambda y: y, loss=nn.CrossEntropyLoss(), **options)[3]
    assert criterion.error_rate < 0.04 and accuracy > plain_accuracy - 0.01 and nll < 1.05 * plain_nll


def trained(classes=3, steps=5, **options):
    loss = mireg.NoisyLabelLoss(classes, **options)
    for _ in range(steps):
        loss(torch.randn(16, classes, requires_grad=True), torch.randint(classes, (16,))).sum().backward()
    return loss


@pytest.mark.parametrize("classes", [2, 7, 1000])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("positions", [(), (2, 3)])
def test_it_is_the_cross_entropy_through_its_confusions(classes, reduction, positions):
    loss = trained(classes, 17 if classes > 64 and not positions else 2, reduction=reduction, ignore_index=-1)
    logits = (3 * torch.randn(5, classes, *positions)).requires_grad_()
    y = torch.randint(-1, classes, (5, *positions))
    y[0], y[1] = -1, 0
    confusions = loss.confusions
    assert_close(confusions.sum(1), torch.ones(classes))
    given = (logits.softmax(1).movedim(1, -1) @ confusions).movedim(-1, 1)
    expected, ours = F.nll_loss(given.log().contiguous(), y, ignore_index=-1, reduction=reduction), loss(logits, y)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (ours, expected)))


def test_only_training_changes_its_state():
    model, loss = mireg.attach(nn.Linear(4, 3)), trained()
    x, y, before = torch.randn(8, 4), torch.randint(3, (8,)), deepcopy(loss.state_dict())
    with torch.no_grad():
        loss(model(x), y)
    loss(nn.Linear(4, 3)(x), y)
    loss(model.eval()(x), y).backward()
    loss.eval()(model.train()(x), y).backward()
    mireg.label_errors(model, [(x, y)], loss, progress=False)
    assert_close(loss.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("classes", [3, 200])
def test_a_run_resumes_exactly(classes):
    criteria = [
        mireg.InformationPenalty(each, mireg.attach(nn.Linear(2, 2)))
        for each in (trained(classes), trained(classes, 0))
    ]
    criteria[1].load_state_dict(criteria[0].state_dict())
    logits, y = torch.randn(16, classes, requires_grad=True), torch.randint(classes, (16,))
    for criterion in criteria * 4:
        criterion.criterion(logits, y).backward()
    assert_close(*(each.state_dict() for each in criteria), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="saved with the shape"):
        mireg.NoisyLabelLoss(4).load_state_dict(criteria[0].criterion.state_dict())


def test_autocast_overflow_masked_classes_and_batches_without_a_label():
    model, loss = nn.Linear(4, 3), trained().bfloat16()
    x, y = torch.randn(8, 4), torch.randint(2, (8,))
    with torch.autocast("cpu"):
        for inputs, targets in (x * torch.nan, y), (x, 0 * y - 100), (x[:0], y[:0]), (x, y):
            value = loss(model(inputs) + torch.tensor([0, 0, -torch.inf]), targets)
            value.backward()
    assert value.dtype == loss.confusions.dtype == torch.float32 and value.isfinite() and 0 < loss.error_rate < 1


def test_a_compiled_step_learns_too():
    model, loss = mireg.attach(nn.Linear(4, 3)), mireg.NoisyLabelLoss(3)
    criterion, x, y = mireg.InformationPenalty(loss, model, mireg.AutoBeta()), torch.randn(8, 4), torch.randint(3, (8,))
    step = torch.compile(lambda: criterion(model(x), y), fullgraph=True, backend="aot_eager")
    for _ in range(3):
        step().backward()
    assert loss.channel.batches == 3


@pytest.mark.parametrize(
    ("shape", "target", "message"),
    [
        ((2, 3), [0, 3], "from 0 to 2, got 3"),
        ((2, 3), [0, -1], "ignore_index"),
        ((2, 3), [0.0, 1.0], "class indices"),
        ((2, 4), [0, 1], r"\(batch, 3, ...\)"),
        ((2, 3), [[0], [1]], r"\(2, 1\)"),
    ],
)
def test_bad_targets(shape, target, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mireg.NoisyLabelLoss(3)(torch.randn(shape), torch.tensor(target))


def test_the_probability_of_an_error_is_bayes_rule(capsys):
    model, loss = nn.Linear(4, 3), trained()
    x, y = torch.randn(6, 5, 4), torch.randint(3, (6, 5))
    y[0, 0] = -100
    errors = mireg.label_errors(model, list(zip(x.split(4), y.split(4), strict=True)), loss)
    joint = model(x).softmax(-1) * loss.confusions.T[y.relu()]
    expected = 1 - joint.gather(2, y.relu()[..., None]).squeeze(2) / joint.sum(2)
    assert_close(errors.probability, expected.where(y >= 0, 0))
    assert torch.equal(errors.suggested, joint.argmax(2).where(y >= 0, y)) and model.training
    assert "100" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"drop_last": True}, {"sampler": torch.utils.data.SubsetRandomSampler(range(5))}]
)
def test_a_loader_whose_order_cannot_be_reported_is_refused(options):
    data = TensorDataset(torch.randn(5, 4), torch.randint(3, (5,)))
    with pytest.raises(ValueError, match="without `shuffle`"):
        mireg.label_errors(nn.Linear(4, 3), DataLoader(data, 2, **options), trained())


@pytest.mark.parametrize(
    ("loss", "message"), [(nn.CrossEntropyLoss(), "NoisyLabelLoss"), (mireg.NoisyLabelLoss(3), "no training")]
)
def test_finding_errors_needs_the_trained_loss(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mireg.label_errors(nn.Linear(4, 3), [(torch.randn(5, 4), torch.randint(3, (5,)))], loss)
