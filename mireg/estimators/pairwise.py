"""Estimators that compare each example's code with the posteriors of all the others."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._utils.precision import no_autocast
from .codes import EstimatorError
from .kernels import Kernel

#: The most examples × units that are compared. The kernel then holds about 1.5 GB.
MAX_ELEMENTS = 2**24
_BLOCK_ROWS = 256
_EXACT_VALUES = 2**22  # At a time.
_TOLERANCE = 0.01  # In nats, for the rounding of one log-density.
_NEGLIGIBLE = 60  # A density this many nats below another changes nothing that float64 can show.


def check_size(examples: int, units: int) -> None:
    if examples * units > MAX_ELEMENTS:
        raise EstimatorError(
            f"{examples} codes of {units} units exceed the pairwise limit of {MAX_ELEMENTS} values. "
            f'Use "marginal" or "covariance", or at most `examples={MAX_ELEMENTS // units}`.'
        )


def bracket(kernel: Kernel, identities: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each example's terms of the contrastive lower bound and of the leave-one-out upper bound.

    Both divide q(uᵢ|xᵢ) by a mixture of N components. The lower bound's includes example i. In the upper bound's,
    the reference prior takes its place, which keeps the bound finite when no other example is near. Examples with
    equal `identities` are copies of one, and are left out together.
    """
    size = len(kernel.own)
    log_copies = torch.zeros_like(kernel.own)
    if identities is not None:
        _, identities, counts = identities.to(kernel.own.device).unique(return_inverse=True, return_counts=True)
        log_copies = counts[identities].to(kernel.own).log()
    has_copies = bool(log_copies.any())
    others = []
    for rows, block in _blocks(kernel):
        if identities is not None and has_copies:
            block.masked_fill_(identities[rows, None] == identities, -math.inf)
        others.append(_logsumexp_(block))
    mixture = torch.cat(others).to(kernel.own)
    ratio = kernel.own + math.log(size)
    lower = ratio - mixture.logaddexp(kernel.own + log_copies)
    upper = ratio - mixture.logaddexp(kernel.reference + log_copies)
    control = kernel.own - kernel.reference - kernel.divergence
    return with_less_noise(lower, control), with_less_noise(upper, control)


def with_less_noise(terms: Tensor, control: Tensor) -> Tensor:
    """Subtract what a control variate, whose expectation is zero, explains of the terms."""
    centred = control - control.mean()
    slope = (centred @ terms / (centred @ centred)).nan_to_num(0, 0, 0).clamp(0, 1)
    return terms - slope * control


def jensen_shannon(kernel: Kernel) -> Tensor:
    """For each code, the Jensen-Shannon divergence between its posterior over the examples and the uniform one."""
    size = len(kernel.own)
    terms = []
    for rows, block in _blocks(kernel):
        block.diagonal(rows.start).copy_(kernel.own[rows])
        probs = block.double().softmax(1)
        mixture = torch.special.entr((probs + 1 / size) / 2).sum(1)
        terms.append(mixture - (torch.special.entr(probs).sum(1) + math.log(size)) / 2)
    return torch.cat(terms)


def induced_loss(kernel: Kernel, labels: Tensor) -> Tensor:
    """−log Q(yᵢ|uᵢ), for the decoder that the encoder induces on the other examples (eq. 13 of Vera et al.)."""
    log_frequency = (labels.bincount()[labels] / len(labels)).log()
    losses = []
    for rows, block in _blocks(kernel):
        alike = _logsumexp_(block.masked_fill(labels[rows, None] != labels, -math.inf)).double()
        alike = alike.logaddexp(kernel.reference[rows] + log_frequency[rows])
        losses.append(_logsumexp_(block).double().logaddexp(kernel.reference[rows]) - alike)
    return torch.cat(losses)


def _blocks(kernel: Kernel) -> Iterator[tuple[slice, Tensor]]:
    """Yield a run of codes, and their log-densities under all posteriors, with their own at −∞."""
    size = len(kernel.own)
    if size < 2:
        raise EstimatorError(f'Pairwise estimators need at least two examples, got {size}. Use "kl".')
    dtype = torch.float32 if _float32_is_enough(kernel) else torch.float64
    statistics, natural, offset = (tensor.to(dtype) for tensor in (kernel.statistics, kernel.natural, kernel.offset))
    rounding = 4 * torch.finfo(dtype).eps * kernel.magnitude
    sharp = (rounding > _TOLERANCE).nonzero().flatten()
    buffer = offset.new_empty(min(_BLOCK_ROWS, size), size)
    for start in range(0, size, _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        with no_autocast(offset):
            block = torch.addmm(offset, statistics[rows], natural.T, out=buffer[: len(statistics[rows])])
        if len(sharp):
            _refine(block, kernel, start, sharp, rounding[sharp])
        if kernel.patterns is not None:
            block.masked_fill_(kernel.patterns[rows, None] != kernel.patterns, -math.inf)
        block.diagonal(start).fill_(-math.inf)
        yield rows, block


def _float32_is_enough(kernel: Kernel) -> bool:
    """It is twice as fast. The trial also catches a global setting that makes its products coarser, such as TF32."""
    if not 4 * torch.finfo(torch.float32).eps * kernel.magnitude.max() <= _TOLERANCE:
        return False
    statistics, natural = kernel.statistics[:_BLOCK_ROWS], kernel.natural[:_BLOCK_ROWS]
    with no_autocast(natural):
        trial = (statistics.float() @ natural.float().T).diagonal() + kernel.offset[:_BLOCK_ROWS]
    return bool((trial - kernel.own[:_BLOCK_ROWS]).abs().max() <= _TOLERANCE / 4)


def _refine(block: Tensor, kernel: Kernel, start: int, sharp: Tensor, rounding: Tensor) -> None:
    """Under a posterior with almost no noise, the product cancels. Work out each density that may matter by itself."""
    floor = torch.minimum(kernel.own, kernel.reference)[start : start + len(block), None] - _NEGLIGIBLE
    rows, columns = (block[:, sharp] + rounding > floor).nonzero().unbind(1)
    block[:, sharp] = -math.inf
    at_a_time = max(1, _EXACT_VALUES // kernel.natural.shape[1])
    for some_rows, some_columns in zip(rows.split(at_a_time), sharp[columns].split(at_a_time), strict=True):
        block[some_rows, some_columns] = kernel.exact(start + some_rows, some_columns)


def _logsumexp_(block: Tensor) -> Tensor:
    """By rows, in place. The clamp keeps exp off its slow path."""
    peak = block.amax(1, keepdim=True)
    return block.sub_(peak.nan_to_num(neginf=0)).clamp_min_(-_NEGLIGIBLE).exp_().sum(1).log() + peak.squeeze(1)
