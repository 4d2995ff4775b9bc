"""Estimators that compare each example's code with the posteriors of all the others.

Every family is exponential, so log q(uᵢ|xⱼ) for all pairs is one product of statistics and natural parameters.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .moments import Moments
from .posteriors import BERNOULLI, SIGNED, Posteriors, Unservable

#: The most examples × units that are compared. The kernel then holds about 800 MB.
MAX_ELEMENTS = 2**24
_BLOCK = 2**21  # Pairs at a time.


def check_size(examples: int, units: int) -> None:
    if examples * units > MAX_ELEMENTS:
        raise Unservable(
            f"{examples} codes of {units} units exceed the pairwise limit of {MAX_ELEMENTS} values. "
            f'Use "marginal" or "covariance", or at most `examples={MAX_ELEMENTS // units}`.'
        )


class Kernel:
    """One seeded code for each example, and its log-density under every posterior, up to a constant for each code."""

    def __init__(self, values: Tensor, seed: int) -> None:
        if len(values) < 2:
            raise Unservable(f'Pairwise estimators need at least two examples, got {len(values)}. Use "kl".')
        generator = torch.Generator().manual_seed(seed)
        moments = Moments.of(Posteriors(values.unsqueeze(1)), full=False)
        self.size, family, units = values.shape
        self.patterns = None
        if family == BERNOULLI:
            logits, on = values[:, 0], moments.means[0]
            code = torch.rand(logits.shape, generator=generator).to(logits).lt_(logits.sigmoid())
            self.statistics, self.natural, self.offset = code, logits, F.logsigmoid(-logits).sum(1)
            self.stand_in = torch.where(code > 0, on, 1 - on).log().sum(1)
            return
        # Without centring, the expanded square would cancel catastrophically.
        loc, scale = values[:, 0] - moments.means[0], values[:, 1]
        code = torch.randn(loc.shape, generator=generator).to(loc).mul_(scale).add_(loc)
        mean, variance = moments.normal_prior()
        log_prior = (code - (mean - moments.means[0])).square_().div_(variance).add_(variance.log()).mul_(-0.5)
        if family == SIGNED:
            sign = values[:, 2].long()
            log_prior = log_prior.where(sign != 0, -0.5 * (code + moments.means[0]).square())
            log_prior += moments.signs().T.gather(0, sign + 1).log()
            # A code has density only under posteriors with its own signs. A 62-bit hash compares them.
            self.patterns = (sign * torch.randint(2**62, (units,), generator=generator).to(sign)).sum(1)
        #: Each code's log-density under the best factorized prior.
        self.stand_in = log_prior.sum(1)
        del log_prior
        self.statistics = torch.cat([code, code.square()], 1)
        del code
        self.natural = torch.cat([loc, torch.full_like(loc[:1], -0.5).expand_as(loc)], 1)
        self.natural.view(-1, 2, units).div_(scale.square().unsqueeze(1))
        self.offset = -0.5 * (self.natural[:, :units] * loc).sum(1) - scale.log().sum(1)

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield a run of codes, their own log-densities, and those under all posteriors with the own one at −∞."""
        step = max(1, _BLOCK // self.size, 256 * (self.size <= 2**15))
        buffer = self.offset.new_empty(min(step, self.size), self.size)
        for start in range(0, self.size, step):
            rows = slice(start, start + step)
            statistics = self.statistics[rows]
            block = torch.addmm(self.offset, statistics, self.natural.T, out=buffer[: len(statistics)])
            if self.patterns is not None:
                block.masked_fill_(self.patterns[rows, None] != self.patterns, -math.inf)
            own = block.diagonal(start).clone()
            block.diagonal(start).fill_(-math.inf)
            yield rows, own, block

    def bracket(self) -> tuple[Tensor, Tensor]:
        """Each example's terms of the contrastive lower bound and of the leave-one-out upper bound.

        Both divide q(uᵢ|xᵢ) by a mixture of N components. The lower bound's includes example i. In the upper bound's,
        the factorized prior stands in for it, which keeps the bound finite when no other example is near.
        """
        parts = [(own, _logsumexp_(block)) for _, own, block in self.blocks()]
        own, others = (torch.cat(column) for column in zip(*parts, strict=True))
        ratio = own + math.log(self.size)
        return ratio - others.logaddexp(own), ratio - others.logaddexp(self.stand_in)

    def jensen_shannon(self) -> Tensor:
        """For each code, the Jensen-Shannon divergence between its posterior over the examples and the uniform one."""
        terms = []
        for rows, own, block in self.blocks():
            block.diagonal(rows.start).copy_(own)
            probs = block.softmax(1)
            mixture = torch.special.entr((probs + 1 / self.size) / 2).sum(1)
            terms.append(mixture - (torch.special.entr(probs).sum(1) + math.log(self.size)) / 2)
        return torch.cat(terms)

    def induced_loss(self, labels: Tensor) -> Tensor:
        """−log Q(yᵢ|uᵢ) for the decoder that the encoder induces on the other examples (eq. 13)."""
        log_frequency = (labels.bincount()[labels] / self.size).log()
        losses = []
        for rows, _, block in self.blocks():
            alike = _logsumexp_(block.masked_fill(labels[rows, None] != labels, -math.inf))
            alike = alike.logaddexp(self.stand_in[rows] + log_frequency[rows])
            losses.append(_logsumexp_(block).logaddexp(self.stand_in[rows]) - alike)
        return torch.cat(losses)


def _logsumexp_(block: Tensor) -> Tensor:
    """By rows, in place. The clamp keeps exp off its slow path, and changes nothing that float64 can show."""
    peak = block.amax(1, keepdim=True)
    return block.sub_(peak.nan_to_num(neginf=0)).clamp_min_(-60).exp_().sum(1).log() + peak.squeeze(1)
