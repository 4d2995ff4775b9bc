"""Which rates belong to which rows: proved, or refused."""

import os
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mireg
from mireg.rates.operations import AlignmentError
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


@pytest.mark.parametrize(
    ("derive", "rows"),
    [
        (lambda z: torch.stack(z.unbind()[::-1]), [3, 2, 1, 0]),
        (lambda z: z[:2], [0, 1]),
        (lambda z: z[torch.tensor([2, 0])], [2, 0]),
        (lambda z: z[torch.tensor([True, False, False, True])], [0, 3]),
        (lambda z: z.flip(0), [3, 2, 1, 0]),
        (lambda z: torch.cat([z[2:], z[:2]]), [2, 3, 0, 1]),
        (lambda z: z[:, :2] @ torch.ones(2, 5), [0, 1, 2, 3]),
        (lambda z: z.T.contiguous().T - z.logsumexp(1, keepdim=True), [0, 1, 2, 3]),
        (lambda z: z.div_(2), [0, 1, 2, 3]),
    ],
)
def test_rows_keep_their_own_rates(model, derive, rows):
    x = batch()[0]
    expected = kl_at(model, x)[rows]
    logits = derive(model(x))
    assert_close(mireg.rate(logits), expected)
    assert_close(added(penalty(model), logits, torch.zeros(len(rows), dtype=torch.long)), BETA * expected.mean())


@pytest.mark.parametrize(
    "derive",
    [
        lambda a, b: torch.eye(4).flip(0) @ a,
        lambda a, b: a[:1].expand(4, 3),
        lambda a, b: a.roll(1, 0),
        lambda a, b: a - a.mean(0),
        lambda a, b: a.softmax(0),
        lambda a, b: torch.cat([a, a]),
        lambda a, b: (a + b) / 2,
        lambda a, b: a.add_(b),
        lambda a, b: torch.stack([a, b]).mean(0),
        lambda a, b: torch.cat([a, b.detach()]),
        lambda a, b: a.detach(),
    ],
)
def test_what_is_ambiguous_is_refused_and_the_remedy_works(model, derive):
    x, criterion = batch()[0], penalty(model)
    first, second = model(x), model(x)
    explicit = criterion.penalty(first)
    logits = derive(first, second)
    with pytest.raises(RuntimeError, match=r"criterion\.penalty\(output\)"):
        criterion(logits, torch.zeros(len(logits), dtype=torch.long))
    assert_close(explicit, BETA * kl_at(model, x).mean())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_a_graph_views_are_followed_and_changes_are_refused(model, context):
    with context():
        logits, y, kl = tokens(model.eval())
        criterion, counted = penalty(model), y != -100
        assert_close(added(criterion, logits.view(-1, 3), y.view(-1)), BETA * kl[counted].mean())
        shifted = added(criterion, logits[:, :-1].transpose(1, 2), y[:, 1:])
        assert_close(shifted, BETA * kl[:, :-1][counted[:, 1:]].mean())
        logits += tokens(model)[0]
        with pytest.raises(RuntimeError, match="carries no rate"):
            mireg.rate(logits)


@pytest.mark.parametrize(
    "arrange",
    [lambda t: t[:2], lambda t: t.transpose(0, 1), lambda t: t[:, 1:3].flip(1)],
    ids=["sliced", "time-first", "reversed"],
)
def test_flattened_tokens(model, arrange):
    logits, y, kl = tokens(model)
    y, kl = arrange(y).reshape(-1), arrange(kl).reshape(-1)
    assert_close(added(penalty(model), arrange(logits).reshape(-1, 3), y), BETA * kl[y != -100].mean())


@pytest.mark.parametrize("inside_the_loss", [False, True])
def test_shifted_labels(model, inside_the_loss):
    def shifted(logits, y):
        return logits[:, :-1].reshape(-1, 3), y[:, 1:].reshape(-1)

    logits, y, kl = tokens(model)
    task = F.cross_entropy(*shifted(logits, y))
    if inside_the_loss:
        loss = mireg.InformationPenalty(lambda *pair: F.cross_entropy(*shifted(*pair)), model, BETA)(logits, y)
    else:
        loss = penalty(model)(*shifted(logits, y))
    assert_close(loss - task, BETA * kl[:, :-1][y[:, 1:] != -100].mean())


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


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("flatten", [False, True])
def test_a_time_first_model(flatten, grad):
    model = mireg.attach(Tagger(lambda z: z.view(-1, 3) if flatten else z), prior="standard")
    criterion, (x, y) = penalty(model), batch(7, 1)
    y[5:] = -100
    kl = kl_at(model, x, lambda x: model.rnn(x)[0])
    for copies in 1, 100, 7:  # The last batch is as large as it is long.
        with torch.set_grad_enabled(grad):
            logits, targets = model(x.repeat(1, copies, 1)), y.repeat(1, copies).view(-1)
            assert_close(mireg.rate(logits), kl.sum().expand(copies))
            assert_close(added(criterion, logits.view(-1, 3), targets), BETA * kl[:5].mean())
            assert_close(criterion.rate, kl[:5].sum())


def test_a_transposition_inside_the_model_is_followed():
    class Transposing(Net):
        def forward(self, x):
            return super().forward(x).transpose(0, 1).contiguous()

    model, (x, y) = mireg.attach(Transposing(), prior="standard"), batch(4, 4)
    y[0, 1:] = -100
    assert_close(added(penalty(model), model(x).view(-1, 3), y.view(-1)), BETA * kl_at(model, x).T[y != -100].mean())


class Video(Net):
    def __init__(self, time_major):
        super().__init__()
        self.time_major = time_major

    def forward(self, clips):
        clips = clips.transpose(0, 1) if self.time_major else clips
        frames = super().forward(clips.flatten(0, 1))
        return frames.unflatten(0, clips.shape[:2]).mean(0 if self.time_major else 1)


@pytest.mark.parametrize("time_major", [False, True])
def test_frames_folded_into_the_batch(time_major):
    model, x, y = mireg.attach(Video(time_major), prior="standard"), batch(3, 4)[0], torch.tensor([0, -100, 2])
    kl = kl_at(model, x).sum(1)
    assert_close(mireg.rate(model(x)), kl)
    assert_close(mireg.predict(model, x).rate, kl)
    assert_close(added(penalty(model), model(x), y), BETA * kl[[0, 2]].mean())
    with torch.no_grad():
        assert_close(added(penalty(model), model(x), y.abs() % 3), BETA * kl.mean())
        assert_close(mireg.MutualInformation()(model(x)), kl.mean())
        with pytest.raises(RuntimeError, match=r"mireg\.MutualInformation"):
            mireg.rate(model(x))


def test_upsampled_logits_charge_each_labelled_image_whole():
    model = mireg.attach(nn.Sequential(nn.Conv2d(4, 3, 1)), prior="standard")
    x, y = torch.randn(2, 4, 3, 3), torch.randint(3, (2, 6, 6))
    y[0, :4] = y[1] = -100
    kl = mireg.rate(model(x))
    assert_close(added(penalty(model), F.interpolate(model(x), 6, mode="bilinear"), y), BETA * kl[0] / 12)


def test_an_inner_site_is_charged_for_unlabelled_tokens_of_a_labelled_example():
    model = mireg.attach(Net(), before=["body", "fc"], prior="standard")
    x, y = batch(3, 4)
    y[0], y[1, 2:] = -100, -100
    logits = model(x)
    inner, head = (mireg.rate(logits, layer=name, positions=True) for name in ("body", "fc"))
    assert_close(inner.sum(1) + head.sum(1), mireg.rate(logits))
    assert_close(
        added(penalty(model), logits.view(-1, 3), y.view(-1)), BETA * (inner[1:].sum() + head[y >= 0].sum()) / 6
    )
    with pytest.raises(ValueError, match="`layer=`"):
        mireg.rate(logits, positions=True)


# Each operation takes logits of shape (a, b, classes), and `origin`, the number of the token behind each (a, b).
# None stands for an origin that is no single token, where only a refusal is right.
def same(operation):
    return lambda z, origin, other: (operation(z), origin)


def moved(operation):
    return lambda z, origin, other: (operation(z), None if origin is None else operation(origin))


def mixed(operation):
    return lambda z, origin, other: (operation(z, other), None)


def overwrite_a_class(z):
    z[..., 0] = -5
    return z


def swap_rows_in_place(z, other):
    z[0] = z[-1] + 0
    return z


OPERATIONS = [
    *map(same, [lambda z: z / 2, torch.tanh, torch.clone, overwrite_a_class]),
    *map(same, [lambda z: z.log_softmax(-1), lambda z: z.double().float(), lambda z: z.mul_(2), lambda z: z.relu_()]),
    *map(
        same, [lambda z: z * z.sigmoid(), lambda z: z @ torch.ones(3, 3), lambda z: z.flip(-1), torch.Tensor.contiguous]
    ),
    *map(
        moved, [lambda t: t.transpose(0, 1), lambda t: t[:2], lambda t: t[:, :-1], lambda t: t[:, ::2], lambda t: t[1:]]
    ),
    *map(moved, [lambda t: t.flip(0), lambda t: t.flip(1), lambda t: t.roll(1, 0), lambda t: t.roll(1, 1)]),
    *map(moved, [lambda t: torch.stack(t.unbind()[::-1]), lambda t: torch.cat(t.split(1, 1)[::-1], 1)]),
    *map(moved, [lambda t: t[torch.arange(len(t)).roll(1)], lambda t: t.flatten(0, 1).unsqueeze(1)]),
    *map(moved, [lambda t: t.flatten(0, 1).unflatten(0, (t.shape[1], t.shape[0])), lambda t: torch.cat([t, t])]),
    *map(moved, [lambda t: t[:1].expand(2, *t.shape[1:]), lambda t: t.repeat_interleave(2, 0)]),
    *map(mixed, [lambda z, other: z + other.sum(), lambda z, other: z.add_(other.mean())]),
    *map(mixed, [lambda z, other: z.flatten(0, 1).cumsum(0).view_as(z), swap_rows_in_place]),
    *map(mixed, [lambda z, other: (torch.ones(len(z), len(z)) @ z.flatten(1)).view_as(z)]),
]
OUTCOMES = Counter()


@settings(max_examples=int(os.environ.get("MIREG_EXAMPLES", 400)))
@given(
    shape=st.tuples(st.integers(2, 4), st.integers(2, 4)),
    chain=st.lists(st.integers(0, len(OPERATIONS) - 1), max_size=4),
    layout=st.sampled_from(["flat", "classes second"]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignored=st.sampled_from([0.0, 0.4]),
    masked=st.booleans(),
    grad=st.sampled_from([True, True, True, False]),
    seed=st.integers(0, 99),
)
def check_a_chain_of_operations(model, shape, chain, layout, reduction, ignored, masked, grad, seed):
    torch.manual_seed(seed)
    x = batch(*shape)[0]
    origin = torch.arange(x.shape[:2].numel()).view(shape)
    with torch.set_grad_enabled(grad):
        logits, other = model(x), model(x)
        for index in chain:
            if min(logits.shape[:2]) < 2 and index >= len(OPERATIONS) - 3:
                continue  # There are no other rows to mix with.
            if 0 in logits.stride():
                logits = logits.clone()  # So that it may be changed in place.
            try:
                logits, origin = OPERATIONS[index](logits, origin, other)
            except RuntimeError:  # torch itself refuses to change some views in place.
                return
        if not logits.numel():
            return
        y = torch.randint(3, logits.shape[:2]).masked_fill(torch.rand(logits.shape[:2]) < ignored, -100)
        y[0, 0] = 0
        # A mask is in the model's own layout, so it is drawn where the logits still have that.
        mask = torch.rand(shape) < 0.7 if masked and all(index < 12 for index in chain) else None
        scored, targets = (logits.reshape(-1, 3), y.reshape(-1)) if layout == "flat" else (logits.transpose(1, 2), y)
        criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(reduction=reduction), model, 1.0)
        try:
            loss = criterion(scored, targets, mask=mask)
        except AlignmentError:
            OUTCOMES["refused"] += 1
            return
    if origin is None:
        OUTCOMES["mixed, and charged"] += 1
        # Every token that informs a row is charged, and none twice.
        assert 0 < criterion.rate * criterion.counts[0] <= kl_at(model, x).sum() * 1.001
        return
    # A token that is scored twice has still passed the layer only once.
    tokens = origin[(y != -100) if mask is None else (y != -100) & mask].unique()
    nats = kl_at(model, x).detach().flatten()[tokens].sum()
    expected = nats / (y != -100).sum() if reduction == "mean" else nats
    assert_close((loss - criterion.criterion(scored, targets)).sum(), expected, rtol=1e-3, atol=1e-3)
    OUTCOMES["equal"] += 1


def test_any_chain_of_operations_is_right_or_refused(model):
    check_a_chain_of_operations(model)
    print(dict(OUTCOMES))
    assert OUTCOMES["equal"] > OUTCOMES["refused"] / 2 > 0
