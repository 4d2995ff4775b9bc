"""All that is kept of one layer's stream of codes, for the metrics and for `measure`."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.precision import in_float64, widest_float
from .codes import FIELDS, Codes, EstimatorError, Family
from .moments import Moments
from .sample import Sample

_HEADER = 7  # Numbers in front of a packed accumulator.
_LAYOUT = "_mireg_layout"


class Accumulator(NamedTuple):
    """Nothing in it is changed in place, so copies may share its tensors.

    Attributes:
        family: That of its codes.
        moments: For the estimators that fit a prior.
        sample: Of the posteriors, for those that compare examples.
    """

    family: Family
    moments: Moments | None = None
    sample: Sample = Sample()

    @staticmethod
    def of_moments(codes: Codes, folds: Tensor | None, full: bool) -> "Accumulator":
        return Accumulator(codes.family, Moments.of(codes, folds, full))

    @staticmethod
    def of_a_sample(codes: Codes, seed: int, identities: Tensor | None = None) -> "Accumulator":
        if identities is not None and codes.mask is not None:
            identities = identities[codes.mask.any(1).cpu()]
        return Accumulator(codes.family, None, Sample.of(codes.by_example().flatten(1), seed, identities))

    def merge(self, other: "Accumulator", examples: int) -> "Accumulator":
        if self._shapes() != other._shapes():
            raise EstimatorError(
                "The code changed its size or its family. Call `reset()` between models, "
                'and use "covariance" or "marginal" for inputs of varying size.'
            )
        moments = None
        if self.moments is not None and other.moments is not None:
            device = self.moments.means.device
            moments = self.moments.merge(Moments(other.family, *(tensor.to(device) for tensor in other.moments[1:])))
        return Accumulator(self.family, moments, self.sample.merge(other.sample, examples))

    def posteriors(self, examples: int) -> tuple[Tensor, Tensor]:
        """The identities of the sample, and its posteriors in float64, of shape (examples, fields, units)."""
        identities, values = self.sample.rows(examples)
        return identities, in_float64(values).unflatten(1, (len(FIELDS[self.family]), -1))

    def _shapes(self) -> tuple[object, ...]:
        return self.family, self.moments and self.moments.scatter.shape, self.sample.width

    def pack(self) -> Tensor:
        """As one flat tensor that describes itself, so that ranks merge theirs by concatenation."""
        shape = (0, 0, 0) if self.moments is None else self.moments.means.shape
        full = self.moments is not None and self.moments.full
        layout = int(self.family), *shape, int(full), self.sample.size, self.sample.width
        tensors = [*(self.moments[1:] if self.moments else ()), *self.sample.chunks]
        header = _header(layout, tensors[0].device)
        packed = torch.cat([header, *(tensor.flatten().to(header.dtype) for tensor in tensors)])
        setattr(packed, _LAYOUT, layout)  # Reading it back from the tensor would wait for the device.
        return packed

    @staticmethod
    def unpack(packed: Tensor) -> list["Accumulator"]:
        accumulators = []
        while len(packed):
            layout = getattr(packed, _LAYOUT, None) or [int(number) for number in packed[:_HEADER].tolist()]
            family, folds, columns, units, full, rows, width = layout
            scatter_shape = (folds, units, units) if full else (folds, units)
            sizes = [_HEADER, folds, folds, folds * columns * units, torch.Size(scatter_shape).numel(), rows * width]
            _, examples, positions, means, scatter, sample, packed = packed.split([*sizes, len(packed) - sum(sizes)])
            means = means.view(folds, columns, units)
            moments = Moments(Family(family), examples, positions, means, scatter.view(scatter_shape))
            chunks = (sample.view(rows, width),) if width else ()
            accumulators.append(Accumulator(Family(family), moments if folds else None, Sample(chunks)))
        return accumulators


@lru_cache(64)
def _header(layout: tuple[int, ...], device: torch.device) -> Tensor:
    """Filled on the device, because a copy would wait for it."""
    with torch.inference_mode(False):
        return torch.stack([torch.full((), each, dtype=widest_float(device), device=device) for each in layout])
