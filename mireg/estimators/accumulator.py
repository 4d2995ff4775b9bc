"""All that is kept of one layer's stream of codes, for the metrics and for `measure`."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._utils.precision import in_float64, widest_float
from .codes import FIELDS, Codes, EstimatorError, Family
from .moments import Moments

_HEADER = 8  # Numbers in front of a packed accumulator.
_SLACK = 1.25  # A sample is cut back once it is this much too large.
_LAYOUT = "_mireg_layout"


@dataclass(frozen=True)
class Accumulator:
    """Nothing in it is changed in place, so copies may share its tensors.

    Attributes:
        layer: A number that stands for the layer.
        family: That of its codes.
        nats: The sum of the rates.
        moments: For the estimators that fit a prior.
        samples: For those that compare examples. Each row is a random key, an example's identity and its posterior.
            The rows with the least keys are a uniform sample, in whatever order accumulators are merged.
    """

    layer: int
    family: Family
    nats: Tensor
    moments: Moments | None = None
    samples: tuple[Tensor, ...] = field(default=())

    def with_sample(self, codes: Codes, seed: int, identities: Tensor | None = None) -> "Accumulator":
        """`identities` are below 2²⁴, so that any float holds them."""
        values = codes.by_example().flatten(1)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        labels = torch.rand(len(values), 2, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
        labels[:, 1] = 0 if identities is None else identities
        return replace(self, samples=(torch.cat([labels.to(values), values], 1),))

    def merge(self, other: "Accumulator", examples: int) -> "Accumulator":
        if self._shapes() != other._shapes():
            raise EstimatorError(
                "The code changed its size or its family. Call `reset()` between models, "
                'and use "covariance" or "marginal" for inputs of varying size.'
            )
        device = self.nats.device
        moments = None
        if self.moments is not None and other.moments is not None:
            moments = self.moments.merge(Moments(other.family, *(tensor.to(device) for tensor in other.moments[1:])))
        samples = (*self.samples, *(rows.to(device) for rows in other.samples))
        merged = Accumulator(self.layer, self.family, self.nats + other.nats.to(device), moments, samples)
        return merged.cut_to(examples) if sum(map(len, samples)) > _SLACK * examples else merged

    def cut_to(self, examples: int) -> "Accumulator":
        if not self.samples:
            return self
        rows = torch.cat(self.samples)
        return replace(self, samples=(rows[rows[:, 0].argsort(stable=True)[:examples]],))

    def sample(self, examples: int) -> tuple[Tensor, Tensor]:
        """The identities of a uniform sample, and its posteriors in float64, of shape (examples, fields, units)."""
        (rows,) = self.cut_to(examples).samples
        rows = in_float64(rows)
        return rows[:, 1].long(), rows[:, 2:].unflatten(1, (len(FIELDS[self.family]), -1))

    def _shapes(self) -> tuple[object, ...]:
        return self.family, self.moments and self.moments.scatter.shape, self.samples and self.samples[0].shape[1]

    def pack(self) -> Tensor:
        """As one flat tensor that describes itself, so that ranks merge theirs by concatenation."""
        folds, columns, units = (0, 0, 0) if self.moments is None else self.moments.means.shape
        full = self.moments is not None and self.moments.full
        rows = sum(map(len, self.samples))
        layout = [
            self.layer,
            int(self.family),
            folds,
            columns,
            units,
            int(full),
            rows,
            self.samples[0].shape[1] if self.samples else 0,
        ]
        dtype = widest_float(self.nats.device)
        header = torch.tensor(layout, dtype=dtype, device="cpu").to(self.nats.device, non_blocking=True)
        tensors = self.nats, *(self.moments[1:] if self.moments else ()), *self.samples
        packed = torch.cat([header, *(tensor.flatten().to(dtype) for tensor in tensors)])
        setattr(packed, _LAYOUT, layout)  # Reading it back from the tensor would wait for the device.
        return packed

    @staticmethod
    def unpack(packed: Tensor) -> list["Accumulator"]:
        accumulators = []
        while len(packed):
            layout = getattr(packed, _LAYOUT, None) or [int(number) for number in packed[:_HEADER].tolist()]
            layer, family, folds, columns, units, full, rows, width = layout
            scatter_shape = (folds, units, units) if full else (folds, units)
            sizes = [_HEADER, 1, folds, folds, folds * columns * units, torch.Size(scatter_shape).numel(), rows * width]
            _, nats, examples, positions, means, scatter, sample, packed = packed.split(
                [*sizes, len(packed) - sum(sizes)]
            )
            moments = Moments(
                Family(family), examples, positions, means.view(folds, columns, units), scatter.view(scatter_shape)
            )
            samples = (sample.view(rows, width),) if width else ()
            accumulators.append(Accumulator(layer, Family(family), nats[0], moments if folds else None, samples))
        return accumulators


def merge_by_layer(accumulators: list[Accumulator], examples: int) -> list[Accumulator]:
    merged: dict[int, Accumulator] = {}
    for each in accumulators:
        merged[each.layer] = merged[each.layer].merge(each, examples) if each.layer in merged else each
    return list(merged.values())
