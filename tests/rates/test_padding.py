"""Padding, and one rate for each example."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mireg
from tests.support import BETA, Net, attached, batch, kl_at, penalty


@pytest.fixture
def model():
    return attached(prior="standard")


def tokens(model, size=3, length=4):
    """Token logits, targets with padding, and the KL of each token."""
    x, y = batch(size, length)
    y[0, 2:] = y[-1, -1] = -100
    return model(x), y, kl_at(model, x)


def added(criterion, logits, y, **options):
    return criterion(logits, y, **options) - F.cross_entropy(logits, y)


VIEWS = {
    "flat": lambda z, y: (z.view(-1, 3), y.view(-1)),
    "classes second": lambda z, y: (z.transpose(1, 2), y),
    "time-first": lambda z, y: (z.permute(1, 2, 0), y.T),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("length", [3, 4])
def test_ignored_targets_on_any_view_of_the_whole_output(model, view, length):
    logits, y, kl = tokens(model, length=length)
    assert_close(added(penalty(model), *VIEWS[view](logits, y)), BETA * kl[y != -100].mean())
    for context in torch.no_grad, torch.inference_mode:
        with context():
            logits, y, kl = tokens(model, length=length)
            criterion = penalty(model)
            criterion(*VIEWS[view](logits, y))
        assert_close(criterion.rate, kl[y != -100].sum() / 3)


def test_shifted_logits_are_charged_whole_unless_a_mask_is_given(model):
    logits, y, kl = tokens(model)
    shifted = logits[:, :-1].reshape(-1, 3), y[:, 1:].reshape(-1)
    assert_close(added(penalty(model), *shifted), BETA * kl.mean())
    mask = F.pad(y[:, 1:] != -100, (0, 1))
    assert_close(added(penalty(model), *shifted, mask=mask), BETA * kl[mask].mean())


@pytest.mark.parametrize("derive", [lambda z: z[:2], lambda z: z.flip(0), lambda z: z / 2, lambda z: z.div_(2)])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_one_rate_for_each_example_needs_the_output_itself(model, derive, context):
    with context(), pytest.raises(RuntimeError, match=r"rate\(output\)\[rows\]"):
        mireg.rate(derive(model(batch()[0])))


def test_a_metric_takes_a_derived_tensor_unless_rows_must_line_up(model):
    logits, y, kl = tokens(model)
    assert_close(mireg.MutualInformation()(logits.flip(0) / 2), kl.sum(1).mean())
    with pytest.raises(RuntimeError, match="shape of one output"):
        mireg.MutualInformation().update(logits[:2])
    metric = mireg.MutualInformation()
    metric.update(logits.flip(0), y)
    with pytest.raises(RuntimeError, match="lines up"):
        metric.compute()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_the_metric_ignores_padding_in_any_integer_type(model, dtype):
    logits, y, kl = tokens(model)
    assert_close(mireg.MutualInformation()(logits, y.to(dtype)), kl[y != -100].sum() / 3)


@pytest.mark.parametrize("mask", [torch.zeros(3, 4, dtype=torch.bool), torch.zeros(3, 4)], ids=["padding", "additive"])
def test_a_users_attention_mask_is_not_guessed_at(mask):
    class Own(Net):
        def forward(self, x, attention_mask=None):
            return super().forward(x)

    model, x = attached(model=Own(), prior="standard"), batch(3, 4)[0]
    assert_close(mireg.rate(model(x, attention_mask=mask)), kl_at(model, x).sum(1))


class Tagger(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.rnn, self.fc, self.arrange = nn.LSTM(5, 6), nn.Linear(6, 3), arrange

    def forward(self, x):
        return self.arrange(self.fc(self.rnn(x)[0]))


@pytest.mark.parametrize("flatten", [False, True])
def test_a_model_that_declares_itself_time_first(flatten):
    model = mireg.attach(Tagger(lambda z: z.view(-1, 3) if flatten else z), prior="standard")
    criterion, (x, y) = penalty(model), batch(7, 1)
    y[5:] = -100
    kl = kl_at(model, x, lambda x: model.rnn(x)[0])
    for copies in 1, 100, 7:  # The last batch is as large as it is long.
        logits, targets = model(x.repeat(1, copies, 1)), y.repeat(1, copies).view(-1)
        assert_close(mireg.rate(logits), kl.sum().expand(copies))
        assert_close(added(criterion, logits.view(-1, 3), targets), BETA * kl[:5].mean())
        assert_close(criterion.rate, kl[:5].sum())


def test_frames_that_are_folded_into_the_batch_have_a_mean_rate_and_no_order():
    class Video(Net):
        def forward(self, clips):
            return super().forward(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]).mean(1)

    model, x, y = mireg.attach(Video(), prior="standard"), batch(3, 4)[0], torch.tensor([0, 1, 2])
    kl = kl_at(model, x)
    assert_close(added(penalty(model), model(x), y), BETA * kl.sum(1).mean())
    assert_close(mireg.MutualInformation()(model(x)), kl.sum(1).mean())
    with pytest.raises(RuntimeError, match="positions=True"):
        mireg.rate(model(x))
    assert_close(mireg.rate(model(x), positions=True), kl.flatten())
    assert mireg.predict(model, x).rate is None


def test_an_inner_site_is_charged_for_unlabelled_tokens_of_a_labelled_example():
    model = mireg.attach(Net(), before=["body", "fc"], prior="standard")
    x, y = batch(3, 4)
    y[0], y[1, 2:] = -100, -100
    logits = model(x)
    inner, head = (mireg.rate(logits, layer=name, positions=True) for name in ("body", "fc"))
    assert_close(inner.sum(1) + head.sum(1), mireg.rate(logits))
    expected = BETA * (inner[1:].sum() + head[y >= 0].sum()) / 6
    assert_close(added(penalty(model), logits.view(-1, 3), y.view(-1)), expected)
    with pytest.raises(ValueError, match="`layer=`"):
        mireg.rate(logits, positions=True)
