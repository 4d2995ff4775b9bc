"""The rate of an output: KL(q(u|x) ‖ prior) in nats, summed over units, positions and layers."""

from collections.abc import Collection, Iterable
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._utils.nested import logits_of
from . import internals, lookup, operations
from .alignment import Alignment
from .lookup import Output
from .operations import UNUSED, AlignmentError, Marks
from .record import Call, Record
from .tracker import add_tracker

EXPLICIT_WAY = (
    "Take the rate from the model's own output instead, with `criterion.penalty(output)`, `metric.update(output)` or "
    "`mireg.rate(output)`, and choose examples with `mask=`."
)


class Charge(NamedTuple):
    """A call, and the positions of it that count. A mask of None keeps all."""

    call: Call
    mask: Tensor | None

    def kl(self) -> Tensor:
        kl = self.call.kl()
        return kl if self.mask is None else kl.where(self.mask, 0)

    def by_example(self, values: Tensor, examples: int, trailing: int = 0) -> Tensor:
        """Values at the call's positions, as (examples, positions, ...). Frames in the batch axis become positions."""
        if self.call.batch_axis is None or self.call.shape[self.call.batch_axis] % max(examples, 1):
            raise AlignmentError(f"It cannot be told which axis of {self.call.layer.name!r} has the examples.")
        positions = self.call.shape.numel() // max(examples, 1)
        return values.movedim(self.call.batch_axis, 0).reshape(
            examples, positions, *values.shape[values.ndim - trailing :]
        )

    def positions(self) -> Tensor | int:
        return self.call.shape.numel() if self.mask is None else self.mask.sum()


class _Source:
    """One output behind the tensor that is read.

    Attributes:
        rows: Which row of that tensor each element of the output goes into. None if the tensor is the output.
        live: The elements that go into a row that counts. None means all.
        kept: The examples that count. None means all.
    """

    def __init__(self, output: Output, calls: list[Call], rows: Marks | None, live: Marks | None) -> None:
        self.record = output.record
        self.alignment = Alignment(output, calls)
        self.rows = rows
        self.live = None if live is None or visibly_all(live) else live
        self.kept: Tensor | None = None
        self.charges = [Charge(call, call.mask) for call in calls]

    def leave_out_unused(self) -> None:
        if self.live is None:
            return
        try:
            self._narrow([self._live_positions(charge.call, self.live) for charge in self.charges])
        except AlignmentError:
            if self.live.is_meta or not self.live.all():  # With nothing to leave out, nothing needs to line up.
                raise
            return
        if self.alignment.calls[-1].batch_axis is not None:
            self.kept = self.alignment.by_example(self.live).any(1)

    def apply(self, mask: Tensor) -> None:
        """Keep what a user's mask keeps. It has one row for each example of this forward."""
        examples = mask.unsqueeze(1).flatten(1).any(1)
        masks = []
        for call, _ in self.charges:
            if mask.ndim > 1 and mask.shape == _batch_first(call):
                masks.append(mask.movedim(0, call.batch_axis or 0))
            else:
                masks.append(self.alignment.spread(call, examples))
        self._narrow(masks)
        self.kept = examples if self.kept is None else examples & self.kept.to(examples.device)

    def _live_positions(self, call: Call, live: Marks) -> Tensor:
        if self.alignment.reads_positions(call):
            return self.alignment.by_position(call, live)
        # Deeper in the model, a token without a label still informs those that have one.
        return self.alignment.spread(call, self.alignment.by_example(live).any(1))

    def _narrow(self, masks: list[Tensor]) -> None:
        for at, ((call, old), mask) in enumerate(zip(self.charges, masks, strict=True)):
            mask = mask.to(call.device, non_blocking=True)
            self.charges[at] = Charge(call, (mask if old is None else mask & old).expand(call.shape))


class Reading:
    """The bottleneck calls behind a tensor, and which of their positions count.

    Args:
        output: What the model returned, or a tensor that was computed from it.
        mask: A user's choice of examples or positions.
        counted: Boolean marks on the logits, true where the loss counts them.
        model: If given, the calls of other models are left out.
    """

    def __init__(
        self, output: Any, mask: Tensor | None = None, counted: Marks | None = None, model: nn.Module | None = None
    ) -> None:
        self.logits = logits_of(output)
        self._model = model
        self._slots: list[Tensor] | None = None
        try:
            self._sources = self._find_sources(None if counted is None or visibly_all(counted) else counted)
            for source in self._sources:
                source.leave_out_unused()
            if mask is not None:
                self._apply(mask)
        except AlignmentError as error:
            raise AlignmentError(f"{error} {EXPLICIT_WAY}") from None
        self.records = [source.record for source in self._sources]
        self.forwards = [source.charges for source in self._sources]
        self.charges = self.forwards[0] if len(self.forwards) == 1 else _each_call_once(self.forwards)

    def is_the_output(self) -> bool:
        return self._sources[0].rows is None

    def examples(self) -> Tensor | int:
        """How many examples count."""
        if len(self._sources) == 1:
            (source,) = self._sources
            return source.alignment.examples if source.kept is None else source.kept.sum()
        return self.kept().sum()

    def examples_of(self, call: Call) -> int:
        """How many examples the forward of a call had."""
        return self._first_source_of(call).alignment.examples

    def predictions(self) -> Tensor | int:
        """How many predictions count: one for each token or pixel at the head, or else one for each example."""
        heads = [(source.alignment, source.charges[-1]) for source in self._sources]
        if all(len(head.call.shape) > 1 and alignment.reads_positions(head.call) for alignment, head in heads):
            return total(head.positions() for _, head in heads)
        return self.examples()

    def rates(self, layers: Collection[nn.Module] = ()) -> Tensor:
        """The rate of each example in `layers`, or in all, in the order of the tensor's rows."""
        try:
            return self._in_order([self._rates_of(source, layers) for source in self._sources])
        except AlignmentError as error:
            raise AlignmentError(
                f"{error} One rate for each example needs that, and the total does not: use the criterion with a mean "
                "or a sum, or `mireg.MutualInformation()`."
            ) from None

    def kept(self) -> Tensor:
        """Whether each example counts."""
        kept = []
        for source in self._sources:
            everything = self.logits.new_ones(source.alignment.examples, dtype=torch.long)
            kept.append(everything if source.kept is None else source.kept.to(everything))
        return self._in_order(kept) > 0

    def example_of_each_row(self) -> Tensor:
        """For each index on the tensor's first axis, the place of its example in `rates`."""
        owners = torch.full((len(self.logits) + 1,), UNUSED, device="cpu")  # Unused marks land in the spare entry.
        for source, slots in zip(self._sources, self._example_slots(), strict=True):
            rows = self._rows_by_example(source)
            owners[rows] = slots[:, None].expand(rows.shape)
        if not operations.used(owners[:-1]).all():
            raise AlignmentError(f"Some rows of this tensor carry no rate. {EXPLICIT_WAY}")
        return owners[:-1]

    def update_priors(self) -> None:
        if torch.is_grad_enabled() and not internals.transforming():
            for call, mask in self.charges:
                if call.training and call.differentiable:
                    call.update_prior(mask)

    def require_gradient(self) -> None:
        for call, _ in self.charges:
            if call.training and not call.differentiable and self.logits.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    f"The bottleneck {call.layer.name!r} ran without gradients, so its rate cannot be trained. "
                    "Checkpoint with `use_reentrant=False`, and keep the layer outside `torch.no_grad()`."
                )

    def _find_sources(self, counted: Marks | None) -> list[_Source]:
        output = lookup.as_output(self.logits)
        if output is not None and (output.record.withdrawn or self._is_wanted(output.record) or output.edge is None):
            return [_Source(output, self._calls_of(output), None, counted)]
        numbers = operations.numbered(len(self.logits), 0, self.logits.ndim)
        found = lookup.trace(self.logits, numbers, self._is_wanted)
        if counted is None:
            lives = [operations.used(rows) for _, rows in found]
        else:
            lives = [live for _, live in lookup.trace(self.logits, counted, self._is_wanted)]
        sources = [
            _Source(output, self._calls_of(output), rows, live)
            for (output, rows), live in zip(found, lives, strict=True)
        ]
        _check_rows(sources, len(self.logits))
        return sources

    def _is_wanted(self, record: Record) -> bool:
        return len(self._own(record.calls)) > 0

    def _own(self, calls: list[Call]) -> list[Call]:
        if self._model is None:
            return calls
        tracker = add_tracker(self._model)
        return [call for call in calls if tracker.owns(call.layer, self._model)]

    def _calls_of(self, output: Output) -> list[Call]:
        record = output.record
        if record.withdrawn:
            raise AlignmentError(record.withdrawn)
        if self._model is not None and record.maker is add_tracker(self._model).token:
            return record.calls
        if not (calls := self._own(record.calls)):
            raise AlignmentError(lookup.FOREIGN)
        # Only a part of the model ran in this forward. The rest may have run before it.
        ran = [call.layer for call in calls]
        missing = [] if self._model is None else [each for each in add_tracker(self._model).layers if each not in ran]
        if output.edge is not None and (missing or record.maker is None):
            earlier = self._own(lookup.earlier_calls(output.edge))
            calls = [call for call in earlier if record.maker is None or call.layer in missing] + calls
        return calls

    def _apply(self, mask: Tensor) -> None:
        examples = self._count_rows()
        shapes = {(examples,), *((examples, *_batch_first(call)[1:]) for call in self._sources[0].alignment.calls)}
        if tuple(mask.shape) not in shapes:
            raise ValueError(
                f"The mask has shape {tuple(mask.shape)}. Use one of {sorted(shapes)}, True where it counts."
            )
        mask = mask.bool()
        if self.is_the_output():
            return self._sources[0].apply(mask)
        for source, slots in zip(self._sources, self._example_slots(), strict=True):
            source.apply(mask[slots.to(mask.device)])  # An example that is not in the tensor is left out already.

    def _rates_of(self, source: _Source, layers: Collection[nn.Module]) -> Tensor:
        rates = [
            source.alignment.gather(charge.call, charge.kl()).to(self.logits.device)
            for charge in self.charges
            if (not layers or charge.call.layer in layers) and self._first_source_of(charge.call) is source
        ]
        return total(rates) if rates else self.logits.new_zeros(source.alignment.examples, dtype=torch.float32)

    def _first_source_of(self, call: Call) -> _Source:
        return next(source for source in self._sources if call in source.alignment.calls)

    def _count_rows(self) -> int:
        if self.is_the_output():
            return self._sources[0].alignment.examples
        return 1 + max((int(slots.max()) for slots in self._example_slots() if len(slots)), default=UNUSED)

    def _in_order(self, values: list[Tensor]) -> Tensor:
        """Put a value for each example of each forward into the order of the tensor's rows."""
        if self.is_the_output():
            return values[0]
        size = self._count_rows()
        slots = torch.cat(self._example_slots()) % (size + 1)  # The unused examples land in the spare entry.
        return values[0].new_zeros(size + 1).index_add(0, slots.to(values[0].device), torch.cat(values))[:size]

    def _example_slots(self) -> list[Tensor]:
        """For each source, the place of each of its examples among those of the tensor."""
        if self._slots is None:
            past_the_end = len(self.logits)
            first_rows = []
            for source in self._sources:
                rows = self._rows_by_example(source)
                first_rows.append(rows.where(operations.used(rows), past_the_end).amin(1))
            order = torch.cat(first_rows).unique()
            self._slots = [torch.searchsorted(order, rows).where(rows < past_the_end, UNUSED) for rows in first_rows]
        return self._slots

    def _rows_by_example(self, source: _Source) -> Tensor:
        numbers = operations.numbered(len(self.logits), 0, self.logits.ndim) if source.rows is None else source.rows
        rows = source.alignment.by_example(numbers)
        owners = operations.numbered(len(rows), 0, 2).expand(rows.shape)
        last_owner = owners.new_empty(len(self.logits) + 1).index_put_((rows,), owners)
        if (operations.used(rows) & (last_owner[rows] != owners)).any():
            raise AlignmentError("A row of this tensor holds several examples.")
        return rows


def total(values: Iterable[Any]) -> Any:
    """A sum that adds no leading zero, which would cost an operation."""
    first, *others = values
    return sum(others, first)


def visibly_all(marks: Marks) -> bool:
    """Whether all are true, if that can be seen without waiting for a device."""
    return marks.device.type == "cpu" and internals.eager() and bool(marks.all())


def _batch_first(call: Call) -> tuple[int, ...]:
    shape = tuple(call.shape)
    return (shape[1], shape[0], *shape[2:]) if call.batch_axis else shape


def _check_rows(sources: list[_Source], size: int) -> None:
    """Each row must come from a forward, and from only one through the same layers."""
    filled = []
    for source in sources:
        assert source.rows is not None
        filled.append(
            torch.zeros(size + 1, dtype=torch.bool, device="cpu").index_fill_(0, source.rows.flatten(), True)[:-1]
        )
    if not torch.stack(filled).any(0).all():
        raise AlignmentError("Part of this tensor carries no rate.")
    for (first, first_rows), (second, second_rows) in combinations(zip(sources, filled, strict=True), 2):
        overlap = bool((first_rows & second_rows).any())
        if first.record is second.record and not torch.equal(first_rows, second_rows):
            raise AlignmentError("This tensor repeats the examples of a forward.")
        if overlap and _are_rivals(first.record, second.record):
            raise AlignmentError("This tensor mixes the outputs of several forwards.")


def _are_rivals(first: Record, second: Record) -> bool:
    return first is not second and first.maker is not None and first.maker is second.maker


def _each_call_once(forwards: list[list[Charge]]) -> list[Charge]:
    masks: dict[Call, Tensor | None] = {}
    for call, mask in (charge for charges in forwards for charge in charges):
        other = masks.get(call, mask)
        masks[call] = None if mask is None or other is None else mask | other
    return [Charge(call, mask) for call, mask in masks.items()]
