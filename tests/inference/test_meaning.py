"""`predict` and `LabelInformation` on outputs of every kind. The noise is faint, so the stock output is the oracle."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.testing import assert_close

import mireg

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Ending(nn.Module):
    def __init__(self, head, ending):
        super().__init__()
        self.head, self.ending = head, ending

    def forward(self, x):
        return self.ending(self.head(x))


def quiet(model, **options):
    return mireg.attach(model, initial_noise=1e-5, **options).eval()


def close(actual, expected):
    assert_close(actual, expected.detach(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("told_by", ["task", "a loss module", "a function", "the activation"])
def test_multi_label(told_by):
    model = quiet(Ending(nn.Linear(4, 3), torch.sigmoid if told_by == "the activation" else lambda z: z))
    if told_by == "a loss module":
        mireg.InformationPenalty(nn.BCEWithLogitsLoss(), model)
    if told_by == "a function":
        mireg.InformationPenalty(F.binary_cross_entropy_with_logits, model)
    prediction = mireg.predict(model, X, task="multilabel" if told_by == "task" else None)
    close(prediction.probs, model.head(X).sigmoid())
    close(prediction.entropy, torch.distributions.Bernoulli(prediction.probs).entropy().sum(1))


@pytest.mark.parametrize(("labels", "problem"), [(3, "multi_label_classification"), (1, None), (2, "regression")])
def test_a_transformers_configuration_declares_the_task(labels, problem):
    config = hf.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9, num_labels=labels, problem_type=problem)
    model, ids = quiet(hf.BertForSequenceClassification(config)), torch.ones(2, 3, dtype=torch.long)
    prediction = mireg.predict(model, input_ids=ids)
    close(prediction.mean, model(ids).logits)
    assert prediction.probs is None if labels < 3 else torch.allclose(prediction.probs, prediction.mean.sigmoid())


def test_regression_has_a_mean_and_a_spread():
    model = mireg.attach(nn.Linear(4, 1)).eval()
    nn.init.constant_(model.bias, 250.6)
    mireg.InformationPenalty(nn.MSELoss(), model)
    prediction = mireg.predict(model, X, samples=5000)
    assert prediction.probs is None and prediction.entropy is None
    assert_close(prediction.mean, model(X), atol=0.02, rtol=0)
    assert_close(
        prediction.std, (model.bottleneck.posterior(X).variance @ model.weight.square().T).sqrt(), atol=0, rtol=0.05
    )


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("classes", "ending"),
    [
        (3, nn.Softmax(1)),
        (3, nn.LogSoftmax(1)),
        (3, lambda z: z.softmax(-1).log()),
        (1, nn.Sigmoid()),
        (1, lambda z: z.sigmoid().squeeze(1)),
        (1, lambda z: z.squeeze(1)),
    ],
)
def test_a_final_activation_is_not_applied_twice(classes, ending, context):
    model, y = quiet(Ending(nn.Linear(4, classes), ending)), torch.tensor([0, 1, 1, 0, 1, 0])
    logits = F.pad(model.head(X), (1, 0)) if classes == 1 else model.head(X)
    with context(), mireg.sampling(model):
        close(mireg.predict(model, X).probs, logits.softmax(1))
        value = mireg.LabelInformation(max(classes, 2))(model(X), y)
    close(value, torch.tensor(2.0).log() - F.cross_entropy(logits, y))


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize("ending", [lambda z: z, lambda z: F.interpolate(z, scale_factor=1.0), nn.Softmax(1)])
def test_the_class_axis_of_a_segmenter_with_an_inner_site(side, ending):
    body = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Conv2d(4, 3, 3, padding=1))
    model, x = quiet(Ending(body, ending), after="head.0"), torch.randn(2, 2, side, side)
    close(mireg.predict(model, x).probs, body(x).softmax(1).movedim(1, -1))


def test_the_class_axis_is_followed_through_a_permutation():
    model, x = quiet(Ending(nn.Linear(4, 3), lambda z: z.transpose(1, 2))), torch.randn(2, 3, 4)
    close(mireg.predict(model, x).probs, model.head(x).softmax(-1))


@pytest.mark.parametrize("side", [3, 5])
def test_label_information_of_pixels(side):
    model, y = mireg.attach(nn.Sequential(nn.Conv2d(2, 3, 1))), torch.randint(3, (4, side, side))
    logits = model(torch.randn(4, 2, side, side))
    entropy = torch.distributions.Categorical(F.one_hot(y).sum(0)).entropy().mean()  # Given the position.
    close(mireg.LabelInformation(3)(logits, y), entropy - F.cross_entropy(logits, y))


def test_what_cannot_be_known_is_asked_for_and_the_answer_works():
    model = quiet(nn.Linear(4, 3))
    mireg.InformationPenalty(lambda z, y: (z - y).abs().mean(), model)(model(X), torch.ones(6, 3))
    with pytest.raises(ValueError, match="task="):
        mireg.predict(model, X)
    close(mireg.predict(model, X, task="regression").mean, model(X))
    scores, x = quiet(Ending(nn.Linear(4, 1), lambda z: z.squeeze(-1))), X.view(2, 3, 4)
    with pytest.raises(ValueError, match="compete"):
        mireg.predict(scores, x)
    close(mireg.predict(scores, x, task="multiclass").probs, scores(x).softmax(1))
    close(mireg.predict(scores, x, task="binary").probs[..., 1], scores(x).sigmoid())
    squashed = quiet(Ending(nn.Linear(4, 3), lambda z: (z.sigmoid() + z.flip(1).sigmoid()) / 2))
    with pytest.raises(ValueError, match="logits or probabilities"):
        mireg.predict(squashed, X)
    close(mireg.predict(squashed, X, task="multilabel").probs, squashed(X))
    shuffled, x = quiet(Ending(nn.Linear(4, 3), lambda z: z.reshape(2, 9).flip(1).view(2, 3, 3))), X.view(2, 3, 4)
    close(mireg.predict(shuffled, x, class_dim=2).probs, shuffled(x).softmax(2))
    with pytest.raises(ValueError, match="does not fit"):
        mireg.predict(model, X, task="binary")


@pytest.mark.parametrize("second", [nn.MSELoss(), nn.BCEWithLogitsLoss()])
def test_criteria_that_disagree_leave_the_task_to_be_asked_for(second):
    model = quiet(nn.Linear(4, 3))
    for loss in nn.CrossEntropyLoss(), second:
        mireg.InformationPenalty(loss, model)
    with pytest.raises(ValueError, match="task="):
        mireg.predict(model, X)
    close(mireg.predict(model, X, task="multiclass").probs, model(X).softmax(1))


def test_raw_logits_between_0_and_1_stay_logits():
    model = quiet(nn.Linear(4, 3))
    nn.init.constant_(model.bias, 0.5)
    close(mireg.predict(model, X / 100, task="multilabel").probs, model(X / 100).sigmoid())


def test_what_a_tokenizer_returns():
    config = hf.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9)
    model = quiet(hf.BertForSequenceClassification(config))
    tokens = hf.BatchEncoding({"input_ids": torch.ones(2, 3, dtype=torch.long)})
    close(mireg.predict(model, tokens).probs, model(**tokens).logits.softmax(1))
