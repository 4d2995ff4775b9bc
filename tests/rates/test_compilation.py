"""torch.compile, and the ways to export."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mireg
from mireg.layers import draws
from tests.support import BETA, Net, agree, attached, batch, gradients, kl_at, penalty


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("prior", ["learned", "marginal"])
def test_a_compiled_model_with_an_eager_loss(kind, prior):
    model, (x, y) = attached(kind, prior=prior), batch()
    compiled, criterion = torch.compile(model, fullgraph=True, backend="aot_eager"), penalty(model)

    def ours():
        first, second = compiled(x), compiled(-x)
        return criterion(first, y) + criterion(second / 2, y)

    def theirs(oracle):
        first, (logits, kl) = oracle.loss(x, y), oracle(-x)
        return first + F.cross_entropy(logits / 2, y) + BETA * kl.mean()

    agree(model, ours, theirs)


def test_a_compiled_whole_step(kind):
    model, (x, y) = attached(kind), batch()
    criterion = penalty(model)
    step = torch.compile(lambda: criterion(model(x), y), fullgraph=True, backend="aot_eager")
    agree(model, step, lambda oracle: oracle.loss(x, y))
    assert model.fc.bottleneck.prior.batches == 2


@pytest.mark.parametrize("whole_step", [False, True])
def test_inductor_agrees_with_eager(whole_step):
    model, (x, y) = attached(), batch()
    eager = deepcopy(model)
    ours, theirs = (penalty(each, mireg.AutoBeta(beta=1, max_beta=1)) for each in (model, eager))
    with mireg.sampling(model, False), mireg.sampling(eager, False):
        if whole_step:
            torch.compile(lambda: ours(model(x), y), fullgraph=True)().backward()
        else:
            model.compile(fullgraph=True)
            ours(model(x), y).backward()
        theirs(eager(x), y).backward()
    assert_close(gradients(model), gradients(eager))


def test_inductor_draws_anew_for_each_call_and_replays_a_checkpoint():
    def noisy(x):
        return x * draws.normal(x)

    x = torch.ones(64, 64, requires_grad=True)
    compiled = torch.compile(lambda: (checkpoint(noisy, x, use_reentrant=False), noisy(x), noisy(x)), fullgraph=True)
    samples = [*compiled(), *compiled()]
    assert_close(torch.autograd.grad(samples[0].sum(), x)[0], samples[0])
    assert_close(torch.stack(samples).flatten(1).cov(), torch.eye(6), atol=0.1, rtol=0)


@pytest.mark.parametrize("beta", [1e-3, None, mireg.Warmup(0.1, 4), mireg.TargetRate(1.0), mireg.AutoBeta(max_beta=9)])
def test_no_recompilation_as_beta_and_the_step_change(beta):
    model, (x, y), counter = mireg.attach(Net()), batch(), CompileCounter()
    criterion, betas = penalty(model, beta), set()
    step = torch.compile(lambda: criterion(model(x), y), fullgraph=True, backend=counter)
    for at in range(4):
        step().backward()
        criterion.step(2.0)
        if isinstance(beta, float):
            criterion.beta = 0.1 * at
        betas.add(criterion.beta)
    assert counter.frame_count == 1 and len(betas) == 4


@pytest.mark.parametrize("latent", [None, 4])
def test_export_has_no_sampling_and_no_rate(kind, latent):
    model, x = attached(kind, latent_features=latent).eval(), batch()[0]
    program = torch.export.export(model, (x,), strict=False)
    assert_close(program.module()(x), model(x))
    assert not any(word in str(node.target) for node in program.graph.nodes for word in ("rand", "norm", "sum", "exp"))
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    assert_close(torch.jit.trace(model, x)(x), model(x))


def test_onnx_runs_in_onnxruntime(kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = attached(kind, latent_features=4).eval(), batch()[0]
    program = torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    assert not [node for node in program.model.graph if node.op_type.startswith(("Random", "Reduce", "Log"))]
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.tensor(logits), model(x))


def test_scripting_and_exporting_in_training_mode_raise():
    with pytest.raises(RuntimeError, match=r"mireg\.detach"):
        torch.jit.script(attached())
    with pytest.raises(RuntimeError, match=r"model\.eval"):
        torch.export.export(attached(), (batch()[0],), strict=False)


@pytest.mark.parametrize("options", [{}, {"kind": "lognormal"}, {"latent_features": 4}])
def test_a_detached_model_has_the_stock_graph(options):
    model, (x, _) = mireg.detach(attached(**options)).eval(), batch()
    ours, stock = (torch.export.export(each, (x,)).graph_module.code for each in (model, Net().eval()))
    assert ours == stock
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("combine", [lambda a, b: a.add_(b), lambda a, b: a / 2 + b / 2])
def test_two_compiled_forwards_behind_one_tensor(backend, combine):
    model, (x, y) = attached(prior="standard"), batch()
    compiled, criterion = torch.compile(model, backend=backend), penalty(model)
    criterion(combine(compiled(x), compiled(-x)), y).backward()
    assert_close(criterion.rate, (kl_at(model, x) + kl_at(model, -x)).mean() / 2)


def test_logits_that_are_derived_inside_a_compiled_step():
    model, (x, y) = attached(), batch()
    criterion = penalty(model)
    step = torch.compile(lambda: criterion(model(x) / 1, y), backend="aot_eager")
    agree(model, step, lambda oracle: oracle.loss(x, y))


def test_compiled_forwards_do_not_pile_up():
    counter, calls = CompileCounter(), weakref.WeakSet()
    compiled = torch.compile(attached(), backend=counter)
    kept = [compiled(batch()[0]) for _ in range(20)]
    calls.update(call for logits in kept for call in logits._mireg_record.record.calls)
    assert sum(call.nbytes() > call._table.nbytes for call in calls) == 1 and counter.frame_count == 1
    del kept
    gc.collect()
    assert len(calls) == 8


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_can_be_asked_anything(in_place):
    model, (x, y) = attached(before=["body", "fc"]).eval(), batch(40)
    compiled = deepcopy(model)
    compiled = (
        compiled.compile(backend="aot_eager") or compiled if in_place else torch.compile(compiled, backend="aot_eager")
    )
    with torch.no_grad():
        assert_close(mireg.rate(compiled(x)), mireg.rate(model(x)))
    answers = []
    for each in model, compiled:
        torch.manual_seed(0)
        probs, report = mireg.predict(each, x).probs, mireg.measure(each, [(x, y)])
        curve = mireg.probe(each, [x], prices=[0.1], steps=2, progress=False)
        answers.append(
            (
                probs,
                report.upper.value,
                curve.information,
                mireg.calibrate(each, [(x, model(x + torch.randn_like(x)).argmax(1))]) > 0,
            )
        )
    assert_close(*answers)


def test_sampling_in_a_worker_thread_reaches_a_compiled_model():
    compiled, x = torch.compile(attached().eval(), backend="aot_eager", fullgraph=True), batch()[0]
    quiet = compiled(x)

    def noisy():
        with mireg.sampling(compiled):
            return compiled(x)

    with ThreadPoolExecutor(1) as pool:
        logits = pool.submit(noisy).result()
    assert mireg.rate(logits).shape == (4,) and not torch.equal(logits, quiet) and torch.equal(compiled(x), quiet)


def test_checkpointing_inside_a_full_graph(kind):
    class Checkpointed(Net):
        def forward(self, x):
            return self.fc(checkpoint(self.body, x, use_reentrant=False).tanh())

    model, (x, y) = attached(kind, Checkpointed(), before=["body", "fc"]), batch()
    compiled, criterion = torch.compile(model, fullgraph=True, backend="aot_eager"), penalty(model)
    agree(model, lambda: criterion(compiled(x), y), lambda oracle: oracle.loss(x, y))
