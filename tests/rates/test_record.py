"""The path from layer to loss: right, or loud."""

import gc
import io
import pickle
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mireg
from mireg.rates.record import Call
from tests.support import BETA, FAMILIES, Net, Oracle, agree, attached, batch, explicit, gradients, penalty


@pytest.fixture
def model(kind):
    return attached(kind)


def test_two_forwards_then_two_losses(model):
    criterion, (x1, y1), (x2, y2) = penalty(model), batch(4), batch(6)

    def ours():
        first, second = model(x1), model(x2)
        return criterion(first, y1) + 2 * criterion(second, y2)

    agree(model, ours, lambda oracle: oracle.loss(x1, y1) + 2 * oracle.loss(x2, y2))


def test_one_loss_on_concatenated_logits(model):
    (x1, y1), (x2, y2) = batch(4), batch(6)
    y, weights = torch.cat([y1, y2]), torch.rand(10)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(reduction="none"), model, BETA)

    def theirs(oracle):
        logits, kl = map(torch.cat, zip(oracle(x1), oracle(x2), strict=True))
        return (F.cross_entropy(logits, y, reduction="none") + BETA * kl.mean()) @ weights

    agree(model, lambda: criterion(torch.cat([model(x1), model(x2)]), y) @ weights, theirs)


@pytest.mark.parametrize("other", ["no_grad", "eval", "discarded"])
def test_another_forward_before_the_loss(model, other):
    x, y = batch()

    def ours():
        logits = model(x)
        with torch.set_grad_enabled(other != "no_grad"):
            model.train(other != "eval")(batch(7)[0])
        return penalty(model.train())(logits, y)

    agree(model, ours, lambda oracle: oracle.loss(x, y))


def test_two_losses_on_one_output_update_the_prior_once(model):
    x, y = batch()

    def ours():
        logits = model(x)
        return penalty(model)(logits, y) + penalty(model)(logits, y)

    agree(model, ours, lambda oracle: 2 * oracle.loss(x, y))
    assert model.fc.bottleneck.prior.batches == 2


def test_a_layer_called_twice(kind):
    layer, (x, y) = FAMILIES[kind](5, prior="learned"), batch()
    model = nn.Sequential(layer, nn.Linear(5, 5), layer)

    def theirs(oracle):
        u, first = explicit(oracle.model[0], x)
        logits, second = explicit(oracle.model[0], oracle.model[1](u))
        return F.cross_entropy(logits, y) + BETA * (first + second).mean()

    agree(model, lambda: penalty(model)(model(x), y), theirs)


def test_several_layers(kind):
    model, (x, y) = attached(kind, before=["body", "fc"]), batch()
    agree(model, lambda: penalty(model)(model(x), y), lambda oracle: oracle.loss(x, y))


def test_parts_called_one_after_the_other(kind):
    model, (x, y) = attached(kind, before=["body", "fc"]), batch()
    criterion = penalty(model)
    mireg.track(model.fc)
    agree(model, lambda: criterion(model.fc(model.body(x).tanh()), y), lambda oracle: oracle.loss(x, y))


def test_a_teacher_is_not_charged_to_its_student(model, kind):
    teacher, (x, y) = attached(kind), batch()
    targets = teacher(x)

    def theirs(oracle):
        logits, kl = oracle(x)
        return F.cross_entropy(logits + targets.detach(), y) + BETA * kl.mean()

    agree(model, lambda: penalty(model)(model(x) + targets, y), theirs)


@pytest.mark.parametrize(
    "derive",
    [lambda t: t / 2, lambda t: t.double().float(), lambda t: t.view(-1, 3), lambda t: t.log_softmax(-1).clone()],
)
def test_derived_outputs(model, derive):
    x, y = batch()

    def theirs(oracle):
        logits, kl = oracle(x)
        return F.cross_entropy(derive(logits), y) + BETA * kl.mean()

    agree(model, lambda: penalty(model)(derive(model(x)), y), theirs)


@dataclass
class Result:
    features: torch.Tensor
    logits: torch.Tensor


class Wrapping(Net):
    def forward(self, x, wrap=lambda features, logits: logits):
        features = self.body(x).tanh()
        return wrap(features, self.fc(features))


@pytest.mark.parametrize("wrap", [lambda f, z: (z, f), lambda f, z: {"features": f, "logits": z}, Result])
def test_containers(kind, wrap):
    model, (x, y) = attached(kind, Wrapping()), batch()
    agree(model, lambda: penalty(model)(model(x, wrap), y), lambda oracle: oracle.loss(x, y))


def test_the_metric_before_or_after_the_loss_and_the_backward(model):
    (x, y), metric = batch(), mireg.MutualInformation()
    expected = Oracle(model)(x)[1].mean()
    logits = model(x)
    values = [metric(logits)]
    loss = penalty(model)(logits, y)
    values.append(metric(logits / 2))
    loss.backward()
    values += [metric(logits), metric(logits / 2)]
    assert_close(torch.stack(values), expected.detach().expand(4))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_validation_has_a_rate_and_leaves_the_prior_alone(model, context):
    x, y = batch()
    expected, before = Oracle(model)(x)[1], deepcopy(model.state_dict())
    with context():
        logits = model.eval()(x)
        criterion = penalty(model)
        assert torch.equal(criterion(logits, y), F.cross_entropy(logits, y))
        assert_close(criterion.rate, expected.mean())
    with torch.no_grad():
        assert_close(mireg.rate(model(x).view(-1, 3)), expected)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_accumulation_matches_one_large_batch(kind):
    model, (x, y) = attached(kind, prior="standard"), batch(8)
    parts = deepcopy(model)
    with mireg.sampling(model, False), mireg.sampling(parts, False):
        penalty(model)(model(x), y).backward()
        for rows in torch.arange(8).split(2):
            (penalty(parts)(parts(x[rows]), y[rows]) / 4).backward()
    assert_close(gradients(parts), gradients(model))


def test_plain_cross_entropy_adds_no_penalty_gradient(kind, prior):
    model, (x, y) = attached(kind, prior=prior), batch()
    agree(model, lambda: F.cross_entropy(model(x), y), lambda oracle: F.cross_entropy(oracle(x)[0], y))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("latent", [None, 4])
def test_autocast_with_loss_scaling(kind, dtype, latent):
    model, (x, y) = attached(kind, latent_features=latent), batch(64)
    reference, scaler = deepcopy(model), torch.amp.GradScaler("cpu", init_scale=64)
    criterion = penalty(model)
    with mireg.sampling(model, False), mireg.sampling(reference, False):
        with torch.autocast("cpu", dtype):
            loss = criterion(model(x).float(), y)
        expected = penalty(reference)(reference(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    expected.backward()
    assert criterion.rate.dtype == torch.float32
    assert_close(loss, expected, rtol=0.02, atol=0)
    assert_close(gradients(model)["fc.weight"], gradients(reference)["fc.weight"], rtol=0.05, atol=0.01)


def test_checkpointing_with_two_forwards_in_flight(kind, prior):
    model, (x1, y1), (x2, y2) = attached(kind, prior=prior), batch(), batch()
    criterion, plain = penalty(model), deepcopy(model)

    def ours():
        first, second = (checkpoint(model, x, use_reentrant=False) for x in (x1, x2))
        return criterion(first, y1) + criterion(second, y2)

    agree(model, ours, lambda oracle: oracle.loss(x1, y1) + oracle.loss(x2, y2))
    for logits in plain(x1), plain(x2):
        mireg.rate(logits)
    assert_close(model.state_dict(), plain.state_dict())


class Reentrant(Net):
    def forward(self, x):
        return checkpoint(self.fc, self.body(x), use_reentrant=True)


def test_reentrant_checkpointing_around_the_layer_raises(kind):
    model, (x, y) = mireg.attach(Reentrant(), kind), batch()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        penalty(model)(model(x), y)


def test_another_models_output_raises(model):
    x, y = batch()
    with pytest.raises(RuntimeError, match="another model"):
        penalty(model)(deepcopy(model)(x), y)


def test_a_bottleneck_that_never_ran_raises(model):
    criterion, (x, y) = penalty(model), batch()
    model(x)
    model.fc = nn.Linear(6, 3)
    with pytest.raises(RuntimeError, match="no bottleneck ran"):
        criterion(model(x), y)


def replicate(module):
    """What nn.DataParallel does to a module for each of several devices."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replicate(child) for name, child in module._modules.items()}
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.clone())
    return replica


def test_data_parallel_replicas_predict_and_are_refused_a_rate(model):
    x, y = batch()
    logits = torch.cat([replicate(model.eval())(rows) for rows in x.split(2)])
    assert_close(logits, model(x))
    logits = torch.cat([replicate(model.train())(rows) for rows in x.split(2)])
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        penalty(model)(logits, y)
    parallel = nn.DataParallel(model)
    parallel.device_ids = [0, 1]
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        penalty(parallel)


@pytest.mark.parametrize("clone", [deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_copies_right_after_a_forward_use_their_own_layer(model, clone):
    x, y = batch()
    criterion = penalty(model)
    criterion(model(x), y)
    twin, its_criterion = clone((model, criterion))
    model.fc.bottleneck.register_forward_hook(lambda *_: pytest.fail("The original's layer ran."))
    agree(twin, lambda: its_criterion(twin(x), y), lambda oracle: oracle.loss(x, y))
    assert not mireg.bottlenecks(nn.Sequential(criterion))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_averaged_model(model, use_buffers):
    average, x = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers), batch()[0]
    for _ in range(2):
        average.update_parameters(model)
    assert_close(mireg.rate(average.eval()(x)), mireg.rate(model.eval()(x)))


def test_saved_logits_load_with_weights_only(model):
    file = io.BytesIO()
    with torch.no_grad():
        torch.save(logits := model(batch()[0]), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), logits)


def test_threads_keep_their_forwards_apart():
    model, barrier = attached().eval(), Barrier(2, timeout=30)
    inputs = [batch(3)[0], batch(5)[0]]
    expected = [mireg.rate(model(x)) for x in inputs]
    model.body.register_forward_hook(lambda *_: barrier.wait() * 0 or None)
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(lambda x: mireg.rate(model(x)), inputs)), expected)


def test_an_interrupted_forward_leaves_nothing_behind(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    x, y = batch()
    with model.fc.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    agree(model, lambda: penalty(model)(model(x), y), lambda oracle: oracle.loss(x, y))


@pytest.mark.parametrize("use", ["nothing", "loss", "backward"])
def test_memory_is_flat_without_the_garbage_collector(kind, use):
    model, (x, y) = attached(kind, Wrapping(), prior="learned"), batch()
    criterion, calls = penalty(model), weakref.WeakSet()
    gc.disable()
    try:
        for _ in range(1000 if use == "nothing" else 100):
            output = model(x, lambda features, logits: OrderedDict(logits=logits, features=features))
            calls.update(output["logits"]._mireg_record.record.calls)
            if use != "nothing":
                loss = criterion(output, y)
            if use == "backward":
                loss.backward()
        assert len(calls) == 1 and isinstance(next(iter(calls)), Call)
    finally:
        gc.enable()


def test_a_layer_that_did_not_run_leaves_the_models_own_indexing_alone(kind):
    model, (x, y) = attached(kind, Wrapping()), batch()
    model.spare = FAMILIES[kind](6)
    criterion = penalty(model)

    def ours():
        return criterion(model(x, lambda features, logits: logits[torch.arange(4)].clone()), y)

    agree(model, ours, lambda oracle: oracle.loss(x, y))


def test_a_rate_in_eval_mode_is_that_of_the_weights_at_the_forward(model):
    x = batch()[0]
    with torch.no_grad():
        expected, logits = Oracle(model)(x)[1], model.eval()(x)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.add_(0.1)
        assert_close(mireg.rate(logits), expected)


@pytest.mark.parametrize("beta", [BETA, {"fc": BETA}])
def test_a_new_head_with_a_new_layer_is_charged(model, kind, beta):
    criterion, (x, y) = penalty(model, beta), batch()
    model.fc = nn.Linear(6, 3)
    attached(kind, model)
    agree(model, lambda: criterion(model(x), y), lambda oracle: oracle.loss(x, y))


def test_per_example_gradients_for_many_steps_with_any_prior_and_beta(prior):
    model, (x, y) = attached(prior=prior), batch(3)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, BETA if prior == "standard" else None)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weights, x, y):
        return criterion(torch.func.functional_call(model, weights, x[None]), y[None])

    with mireg.sampling(model, False):
        for _ in range(120 if prior == "standard" else 1):
            rows = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        assert_close(rows["fc.weight"][0], torch.func.grad(loss)(weights, x[0], y[0])["fc.weight"])
    assert rows["fc.bottleneck.noise.bias"].all()


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantization_names_a_remedy_that_works():
    model, x = attached().eval(), batch()[0]
    with pytest.raises(RuntimeError, match=r"mireg\.detach"):
        torch.ao.quantization.quantize_dynamic(model)(x)
    assert_close(torch.ao.quantization.quantize_dynamic(mireg.detach(model))(x), model(x), atol=0.05, rtol=0)


def test_an_interrupted_model_does_not_collect_another_models_calls(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    with model.fc.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(batch()[0])
    call = weakref.ref(attached()(batch()[0])._mireg_record.record.calls[0])
    assert call() is None


def test_outputs_that_a_later_hook_replaces_carry_the_rate(model):
    """DeepSpeed's ZeRO-3 registers such a hook after `attach`."""
    model.register_forward_hook(lambda module, args, output: output.clone())
    x = batch()[0]
    for context in torch.enable_grad, torch.no_grad:
        with context():
            assert_close(mireg.rate(model.eval()(x)), Oracle(model)(x)[1])
