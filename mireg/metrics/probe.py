"""How many nats a trained model needs at a site, found by fitting nothing but the noise there."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from glob import has_magic
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.hub import tqdm

from .._utils import checks, loaders
from .._utils.loaders import IGNORE_INDEX, Batch, Unpack
from .._utils.modes import mode, own_random_stream
from .._utils.nested import logits_of
from ..attaching.placing import beside_the_present_one, placing
from ..attaching.sites import Names, Site, find_sites, geometry, tensors_at
from ..attaching.tracking import bottlenecks, track
from ..estimators.moments import FOLDS
from ..inference.meaning import Meaning, head_scores, meaning_of
from ..inference.replay import Prefix, replaying
from ..layers import GaussianBottleneck
from ..rates.internals import uncompiled
from ..rates.reading import read
from ..rates.tracker import remove_tracker, tracker_of
from .prober import STRENGTHS, Prober, Remembered, decide
from .repeats import fingerprints, identities_of

#: The most bytes that are remembered of what comes before the sites.
MAX_BYTES = 2**32


def probe(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    before: Names = None,
    after: Names = None,
    prices: Sequence[float] | None = None,
    steps: int = 200,
    examples: int = 8192,
    task: str | None = None,
    ignore_index: int = IGNORE_INDEX,
    seed: int = 0,
    unpack: Unpack | None = None,
    progress: bool = True,
    **layer_options: Any,
) -> Any:
    """Find how much information a trained classifier needs at a site. The model is left as it was.

    At each price, Gaussian noise at the site is fitted to keep the model's own prediction for the fewest nats. What
    comes before the sites runs once for all of them.

    Args:
        model: Any classifier. It runs in eval mode.
        loader: As for `measure`. Labels are used only for the accuracy.
        before: The module whose input gets the noise, or a pattern or a list of them. The default is the head.
        after: Or those whose output does.
        prices: Of one nat. The default is six that fit the site's size, and lower ones until one keeps the accuracy.
        steps: Of Adam, on one batch each, for each price. The first price gets twice as many.
        examples: Reading stops once there are this many.
        task: As for `predict`.
        ignore_index: The target that the accuracy leaves out.
        seed: Seeds the noise.
        unpack: As for `measure`.
        progress: Show a progress bar.
        **layer_options: Keywords for the `GaussianBottleneck`, such as `dim` or `initial_noise`.

    Returns:
        A `Curve`. For a pattern, a list or several sites, a dict of them by the modules' names.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> list(mireg.probe(model, [torch.randn(100, 4)], after="[01]", steps=10, progress=False, in_features=8))
        ['0', '1']
    """
    checks.module(model)
    checks.count("steps", steps)
    checks.count("examples", examples)
    for price in prices or ():
        checks.positive("A price", price)
    with ExitStack() as stack:
        for context in mode(model, training=False), own_random_stream(model, seed), torch.inference_mode(False):
            stack.enter_context(context)
        stack.enter_context(torch.no_grad())
        stack.enter_context(uncompiled(model))
        model = getattr(model, "_orig_mod", model)
        sites = find_sites(model, before, after)
        batches = loaders.read(model, loader, unpack)
        first = next(batches)
        layers = [stack.enter_context(_noise_at(model, site, first, layer_options)) for site in sites]
        probers = [Prober(layer, stack.enter_context(replaying(model, [layer])), seed) for layer in layers]
        _remember(model, probers, chain([first], batches), examples, task, ignore_index)
        total = len(sites) * steps * (len(prices or STRENGTHS) + 1)
        bar = stack.enter_context(tqdm(total=total, unit="step", disable=not progress))
        curves = [
            each.curve(str(site), sorted(prices or ()), steps, bar.update)
            for site, each in zip(sites, probers, strict=True)
        ]
    if len(sites) == 1 and all(
        each is None or (isinstance(each, str) and not has_magic(each)) for each in (before, after)
    ):
        return curves[0]
    names = [site.named or site.name for site in sites]
    return dict(zip(names if len(set(names)) == len(names) else map(str, sites), curves, strict=True))


def _remember(
    model: nn.Module,
    probers: list[Prober],
    batches: Iterable[Batch],
    examples: int,
    task: str | None,
    ignore_index: int,
) -> None:
    """Run what comes before the sites, without noise."""
    seen = size = 0
    for batch in batches:
        with head_scores(model) as heads:
            output, prefixes = _record(model, probers, batch)
        if not seen:
            meaning = meaning_of(model, output, heads, task)
            if meaning.task == "regression":
                raise ValueError(
                    "`probe` measures accuracy, so it takes a classifier. Train a regressor with `mireg.attach`."
                )
        remembered = _as_remembered(batch, output, meaning, ignore_index)
        for prober, prefix in zip(probers, prefixes, strict=True):
            prober.meaning = meaning
            prober.batches.append((prefix, remembered))
        size += sum(prefix.nbytes() for prefix in prefixes)
        if size > MAX_BYTES:
            raise ValueError(
                f"What reaches the sites takes over {MAX_BYTES >> 30} GB. Pass `examples={seen}`, or fewer sites."
            )
        seen += len(remembered.hashes)
        if seen >= examples:
            break
    held_out = torch.cat([batch.held_out for _, batch in probers[0].batches])
    if held_out.all() or not held_out.any():
        raise ValueError(f"`probe` fits on half of the distinct examples, and {seen} are too few to split. Pass more.")


def _record(model: nn.Module, probers: list[Prober], batch: Batch) -> tuple[Tensor, list[Prefix]]:
    """The first batch shows, for each site, whether more than the last module's output goes past it."""
    with ExitStack() as stack:
        recordings = [each.replayer.recording(batch.args, batch.kwargs, max(each.limit, 0)) for each in probers]
        prefixes = list(map(stack.enter_context, recordings))
        output = logits_of(model(*batch.args, **batch.kwargs))
    unproved = [
        (each, prefix) for each, prefix in zip(probers, prefixes, strict=True) if not each.batches and each.limit >= 0
    ]
    failed = [each for each, prefix in unproved if each.replayer.checked_replay(prefix, output) is None]
    for each in failed:
        each.limit = -1 if each.limit else MAX_BYTES  # Below zero, the whole model runs each time.
    if failed:
        return _record(model, probers, batch)
    whole = Prefix(batch.args, batch.kwargs)
    return output, [whole if each.limit < 0 else prefix for each, prefix in zip(probers, prefixes, strict=True)]


def _as_remembered(batch: Batch, output: Tensor, meaning: Meaning, ignore_index: int) -> Remembered:
    logits = meaning.logits(output[None])[0]
    decided = decide(logits, meaning)
    target = decided if batch.target is None else batch.target.to(decided.device)
    if target.numel() != decided.numel():
        raise ValueError(
            f"Targets of shape {tuple(target.shape)} do not fit predictions of shape {tuple(decided.shape)}. "
            "Give class indices, or a loader without targets."
        )
    target = target.view_as(decided).long()
    hashes = fingerprints(batch, read(output).size)
    held_out = identities_of(hashes) // FOLDS % 2 == 1  # Copies fall into one half.
    return Remembered(logits, target, target != ignore_index, hashes, held_out.to(logits.device))


@contextmanager
def _noise_at(model: nn.Module, site: Site, batch: Batch, options: dict[str, Any]) -> Iterator[GaussianBottleneck]:
    """A temporary layer at the site, with the trackers that it needs."""
    untracked = [module for module in model.modules() if tracker_of(module) is None]
    width, dim = _geometry(model, site, batch, options)
    with ExitStack() as stack:
        stack.callback(_restore_tracking, model, untracked)
        stack.enter_context(beside_the_present_one(model.get_submodule(site.name), site.side))
        place = stack.enter_context(placing(model, keep=False))
        name = place(site, "gaussian", {**options, "in_features": width, "dim": dim})[0]
        layer: Any = track(model).get_submodule(name).float()
        yield layer


def _geometry(model: nn.Module, site: Site, batch: Batch, options: dict[str, Any]) -> tuple[int, int]:
    try:
        return geometry(model, site, None, options)
    except ValueError:  # The layers there do not declare it.
        return geometry(model, site, tensors_at(model, [site], batch.kwargs or batch.args)[0], options)


def _restore_tracking(model: nn.Module, untracked: list[nn.Module]) -> None:
    if bottlenecks(model):
        track(model)
    for module in untracked:
        remove_tracker(module)
