"""Two gloo processes on loopback. They are started once for each group of checks."""

import os
import time
from contextlib import nullcontext
from copy import deepcopy
from datetime import timedelta
from importlib.metadata import version
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from packaging.version import Version
from torch.distributed.fsdp import fully_shard
from torch.distributions import Normal
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import mireg
from mireg.metrics.information import ESTIMATORS
from tests.support import BETA, Net, Oracle, attached, batch, gradients, kl_at, penalty

CASES = list(product(["gaussian", "lognormal", "rbm"], ["standard", "learned", "marginal"]))


def gather(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def rolled(draw, places):
    return lambda *args, **kwargs: draw(*args, **kwargs).roll(places)


def oracle_gradients(oracle, batches):
    """The mean over the ranks, each with its own noise: rank r rolls the draws by r places."""
    for rank, step in product(range(2), range(len(batches))):
        x, y = batches[step][rank]
        torch.manual_seed(step)
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in (torch, "rand"), (torch.distributions.normal, "_standard_normal"):
                patch.setattr(owner, name, rolled(getattr(owner, name), rank))
            logits, kl = oracle(x)
        ((F.cross_entropy(logits, y) + BETA * kl.mean()) / 2).backward()
    return gradients(oracle.model)


def check_step(rank, model, wrap, accumulate=False):
    oracle, batches = Oracle(model), [[batch(), batch()] for _ in range(1 + accumulate)]
    criterion = penalty(model)
    wrapped = wrap(model)
    for step, pair in enumerate(batches):
        torch.manual_seed(step)
        with wrapped.no_sync() if step < len(batches) - 1 else nullcontext():
            criterion(wrapped(pair[rank][0]), pair[rank][1]).backward()
    ours = {
        name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in gradients(model).items()
    }
    assert_close(ours, oracle_gradients(oracle, batches), rtol=1e-3, atol=1e-5)
    criterion(wrapped(pair[rank][0]), pair[rank][1]).backward()  # DDP reports a missed parameter on the next step.
    assert_close(*gather(dict(model.named_buffers())), rtol=0, atol=0)


def ddp(rank):
    for (kind, prior), options in product(CASES, [{}, {"find_unused_parameters": True}, {"static_graph": True}]):
        check_step(rank, attached(kind, prior=prior), lambda m, o=options: DistributedDataParallel(m, **o))
    for kind, prior in CASES:
        if prior != "marginal":  # That one moves between the micro-batches.
            check_step(rank, attached(kind, prior=prior), DistributedDataParallel, accumulate=True)


def fsdp(rank):
    def shard(model, units):
        for name in units:
            fully_shard(model.get_submodule(name))
        return fully_shard(model)

    for (kind, prior), units in product(CASES, [[], ["body", "fc"], ["fc.bottleneck"]]):
        check_step(rank, attached(kind, prior=prior), lambda m, u=units: shard(m, u))


def noise_and_beta(rank):
    for kind in "gaussian", "lognormal", "rbm":
        assert not torch.equal(*gather(mireg.attach(Net(), kind)(batch(16)[0]).detach()))
    for schedule in None, mireg.Warmup(0.1, 5), mireg.TargetRate(1.0), mireg.AutoBeta(beta=9, max_beta=9):
        model = mireg.attach(Net())
        criterion = penalty(model, schedule)
        start = criterion.beta
        for _ in range(3):
            x, y = [batch(), batch()][rank]
            criterion(model(x), y)
            assert len(set(gather(criterion.beta))) == 1
            criterion.step(1.0 + 3 * rank)
        assert len({start, *gather(criterion.beta)}) == 2


def metrics(rank):
    loc, model, (x, y) = torch.randn(300, 3), attached().eval(), batch(300)
    for rows in [slice(0, 70), slice(70, 300)][rank], [slice(0, 300), None][rank]:
        for estimator in ESTIMATORS:
            ours, alone = (mireg.MutualInformation(estimator, sync_on_compute=sync) for sync in (True, False))
            feed = (lambda at: model(x[at])) if estimator == "kl" else (lambda at: Normal(loc[at], 1.0))
            alone.update(feed(slice(None)))
            if rows is not None:
                ours.update(feed(rows))
            exact = estimator in ("kl", "covariance")
            assert_close(ours.compute(), alone.compute(), rtol=1e-5 if exact else 0.25, atol=0)
            assert_close(*gather(ours.compute()))
        labels, twin = mireg.LabelInformation(3), deepcopy(model).train()
        logits = twin(x[rows or slice(0)])
        labels.update(logits, y[rows or slice(0)])
        loss = F.cross_entropy(torch.cat(gather(logits.detach())), y)
        assert_close(labels.compute(), torch.distributions.Categorical(y.bincount()).entropy() - loss)


class Step(torch.nn.Module):
    """A model and its criterion in one module, as Lightning wraps them."""

    def __init__(self, beta):
        super().__init__()
        self.model = attached()
        self.criterion = penalty(self.model, beta)

    def forward(self, x, y):
        return self.criterion(self.model(x), y)


def ddp_around_the_criterion(rank):
    module, losses = Step(mireg.AutoBeta()), []
    wrapped = DistributedDataParallel(module)
    for _ in range(4):
        x, y = [batch(), batch()][rank]
        wrapped(x * (1 + 9 * rank), y).backward()
        losses += gather(module.criterion.task_loss)
    total, weight, _ = module.criterion.schedules[0].totals
    assert_close(total / weight, torch.stack(losses).mean(), rtol=0.01, atol=0)
    assert_close(*gather(module.criterion.state_dict()), equal_nan=True)


def wrong_labels(rank):
    for classes in 3, 70:
        model, loss = mireg.attach(torch.nn.Linear(5, classes)), mireg.NoisyLabelLoss(classes)
        criterion, wrapped = mireg.InformationPenalty(loss, model, mireg.AutoBeta()), DistributedDataParallel(model)
        for _ in range(6):
            x, y = [batch(8), batch(3)][rank]
            criterion(wrapped(x), y).backward()
        assert loss.error_rate != pytest.approx(0.2)
        assert_close(*gather(criterion.state_dict()), rtol=0, atol=0, equal_nan=True)


def per_example_rates_behind_ddp(rank):
    model, (x, y) = attached(prior="standard"), batch(3, 4)
    y[0, 1:] = -100
    logits = DistributedDataParallel(model, find_unused_parameters=True)(x)
    criterion, kl = penalty(model), kl_at(model, x)
    assert_close(mireg.rate(logits), kl.sum(1))
    assert_close(criterion(logits.view(-1, 3), y.view(-1)) - criterion.task_loss, BETA * kl[y >= 0].mean())


def accelerates_fsdp_loader(rank):
    from accelerate.utils.fsdp_utils import fsdp2_load_full_state_dict

    if Version(version("accelerate")) < Version("1.16"):  # Before that, it loads no model that has buffers.
        return
    source = attached()
    model = fully_shard(mireg.attach(Net()))
    accelerator = SimpleNamespace(is_main_process=rank == 0, device=torch.device("cpu"))
    fsdp2_load_full_state_dict(accelerator, model, source.state_dict() if rank == 0 else {})
    x = batch()[0]
    assert_close(mireg.rate(model.eval()(x)), mireg.rate(source.eval()(x)))


def worker(rank, file, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", timedelta(seconds=120), world_size=2, rank=rank)
    for check in checks:
        torch.manual_seed(0)
        check(rank)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(1)  # gloo's threads outlive the group, and abort the process if it exits while they free tensors.


@pytest.mark.parametrize(
    "checks",
    [
        (ddp, ddp_around_the_criterion, wrong_labels, per_example_rates_behind_ddp),
        (fsdp, accelerates_fsdp_loader),
        (noise_and_beta, metrics),
    ],
    ids=["ddp", "fsdp2", "state"],
)
def test_two_ranks(checks, tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "rendezvous", checks), nprocs=2)
