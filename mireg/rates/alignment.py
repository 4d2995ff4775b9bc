"""Match the elements of a model's output with the examples and positions of its bottleneck calls.

Behind the last bottleneck, the autograd graph is followed as far as its operations are known. Further in, and where
there is no graph, a network is relied on to keep each example at its place on the batch axis. The shapes must agree.
"""

import math

import torch
from torch import Tensor

from . import internals, operations
from .internals import Edge
from .lookup import Output, follow
from .operations import AlignmentError, Marks
from .record import Call

# No network's layer does these to a batch and leaves it as it was.
_REORDERING = "Gather", "Roll", "Sort", "Take", "Topk", "IndexPut", "Scatter", "MaskedSelect", "Repeat"


class Alignment:
    """How one output relates to `calls`, the last of which is nearest to it."""

    def __init__(self, output: Output, calls: list[Call]) -> None:
        self.output = output
        self.calls = calls
        self.examples = self._count_examples()
        self._reads_positions: dict[int, bool] = {}  # By the index of the call.
        self._ends: list[tuple[Edge, Marks]] | None = None

    def by_example(self, marks: Marks) -> Tensor:
        """Sort marks on the output into one row for each example."""
        last = self.calls[-1]
        if self._last_call_has_the_batch():
            return _rows(self.by_position(last, marks), _batch_axis(last), self.examples)
        return _rows(marks, self._output_batch_axis(), self.examples)

    def by_position(self, call: Call, marks: Marks) -> Marks:
        """Take marks on the output to the positions of a call that `reads_positions`."""
        if call.edge is not None and self._has_graph(call):
            on_code = dict(self._follow(marks))[call.edge]
            return operations.collapse(on_code, [on_code.ndim - 1]).squeeze(-1)
        class_axis = self._class_axis(call)
        if class_axis is None:
            return operations.reshape(marks, self.output.shape, tuple(call.shape))
        shape = self.output.shape[:class_axis] + self.output.shape[class_axis + 1 :]
        return operations.reshape(
            operations.collapse(marks, [class_axis]).squeeze(class_axis), shape, tuple(call.shape)
        )

    def reads_positions(self, call: Call) -> bool:
        """Whether each position of the call gives its own part of the output, and informs no other."""
        index = self.calls.index(call)
        if index not in self._reads_positions:
            self._reads_positions[index] = self._check_positions(call)
        return self._reads_positions[index]

    def spread(self, call: Call, values: Tensor) -> Tensor:
        """Give each position of a call its example's value, in a shape that broadcasts."""
        owners = self._owners(call)
        values = values.to(call.device) if owners is None else values.to(call.device)[owners.to(call.device)]
        return values.view([-1 if axis == _batch_axis(call) else 1 for axis in range(len(call.shape))])

    def gather(self, call: Call, values: Tensor) -> Tensor:
        """Sum a value for each position of a call into one for each example."""
        positions = [axis for axis in range(len(call.shape)) if axis != _batch_axis(call)]
        rows = values.sum(positions) if positions else values
        owners = self._owners(call)
        return rows if owners is None else rows.new_zeros(self.examples).index_add(0, owners.to(rows.device), rows)

    def _check_positions(self, call: Call) -> bool:
        placed_last_by_hand = call is self.calls[-1] and not call.layer.attachment
        if not (call.layer.at_head or placed_last_by_hand):
            return False
        try:
            everything = torch.ones([1] * len(self.output.shape), dtype=torch.bool, device="cpu")
            return bool(self.by_position(call, everything).all()) if self._has_graph(call) else self._fits(call)
        except (AlignmentError, KeyError):
            return False

    def _count_examples(self) -> int:
        shape = self.output.shape
        for call in reversed(self.calls):
            flattened = any(math.prod(call.shape[:axes]) == shape[0] for axes in range(2, len(call.shape) + 1))
            transposed = len(call.shape) > 1 and len(shape) > 2 and tuple(call.shape[:2]) == (shape[1], shape[0])
            if flattened or transposed:
                return call.shape[call.batch_axis or 0]
        return shape[1] if self._output_is_time_first() else shape[0]

    def _output_is_time_first(self) -> bool:
        shape, last = self.output.shape, self.calls[-1]
        has_tokens = len(shape) > 2 or shape == tuple(last.shape)
        return has_tokens and shape[:2] == self.output.record.time_first

    def _output_batch_axis(self) -> int:
        shape, last = self.output.shape, self.calls[-1]
        axis = 0
        if self._output_is_time_first():
            axis = 1 if shape[0] != shape[1] else _batch_axis(last)
        if shape[axis] != self.examples:
            raise AlignmentError(self._mismatch(last))
        return axis

    def _last_call_has_the_batch(self) -> bool:
        last = self.calls[-1]
        return len(last.shape) > 1 and last.shape[last.batch_axis or 0] == self.examples and self.reads_positions(last)

    def _owners(self, call: Call) -> Tensor | None:
        """The example that each row of a call belongs to. None means that they are the same, in order."""
        rows = call.shape[_batch_axis(call)]
        if self._has_graph(call) and not self._last_call_has_the_batch():
            return self._owners_in_graph(call, rows)
        return None if rows == self.examples else self._folded(call, rows)

    def _folded(self, call: Call, rows: int) -> Tensor:
        """Several rows for each example, in an order that the host library or the output itself shows."""
        shown = any(tuple(each.shape) == (rows,) and self._fits(each) for each in self.calls if each.layer.at_head)
        if not (shown or self.output.record.from_host) or not self.examples or rows % self.examples:
            raise AlignmentError(self._mismatch(call))
        return torch.arange(rows, device="cpu") // (rows // self.examples)

    def _owners_in_graph(self, call: Call, rows: int) -> Tensor | None:
        ends = self._examples_in_graph()
        own = [marks for edge, marks in ends if edge == call.edge]
        # An earlier call has the order of the nearest tensors behind which the graph was not followed.
        later = [marks for edge, marks in ends if _is_after(edge, call)]
        for marks in own or later:
            axis = _batch_axis(call) if own else self._axis_of_size(marks, rows)
            if axis is not None:
                owners = operations.collapse(_rows(marks, axis, rows), [1]).squeeze(1)
                if operations.used(owners).all():
                    return None if torch.equal(owners, torch.arange(self.examples, device="cpu")) else owners
        raise AlignmentError(self._mismatch(call))

    def _axis_of_size(self, marks: Marks, rows: int) -> int | None:
        if self.examples == 1:
            return 0
        return next((axis for axis, size in enumerate(marks.shape[:2]) if size == rows), None)

    def _examples_in_graph(self) -> list[tuple[Edge, Marks]]:
        if self._ends is None:
            self._ends = self._follow(
                operations.numbered(self.examples, self._output_batch_axis(), len(self.output.shape))
            )
        return self._ends

    def _follow(self, marks: Marks) -> list[tuple[Edge, Marks]]:
        codes = {call.edge for call in self.calls}
        oldest = min(internals.creation_order(edge.node) for edge in codes if edge is not None)

        def is_end(edge: Edge) -> bool:
            if internals.operation_name(edge.node) in _REORDERING:
                raise AlignmentError("The model reorders its rows after a bottleneck.")
            return edge in codes or not operations.is_known(edge)

        assert self.output.edge is not None
        return list(follow(self.output.edge, marks, codes.__contains__, is_end, oldest))

    def _has_graph(self, call: Call) -> bool:
        return self.output.edge is not None and call.edge is not None and not self.output.record.from_host

    def _fits(self, call: Call) -> bool:
        try:
            self._class_axis(call)
        except AlignmentError:
            return False
        return True

    def _class_axis(self, call: Call) -> int | None:
        """The axis without which the output has the call's positions, in their order. None if it has no other."""
        shape, strides = self.output.shape, self.output.strides
        if _is_regrouping(shape, call.shape) and _is_descending(shape, strides):
            return None
        candidates = []
        for axis in range(1, len(shape)):
            others = shape[:axis] + shape[axis + 1 :]
            other_strides = None if strides is None else strides[:axis] + strides[axis + 1 :]
            if _is_regrouping(others, call.shape) and _is_descending(others, other_strides):
                candidates.append(axis)
        if len(candidates) > 1 and strides is not None:  # As many classes as positions. The head's layout tells.
            by_stride = sorted(candidates, key=lambda axis: strides[axis])
            candidates = [by_stride[0] if call.layer.dim == -1 else candidates[0]]
        if len(candidates) != 1:
            raise AlignmentError(self._mismatch(call))
        return candidates[0]

    def _mismatch(self, call: Call) -> str:
        return (
            f"{call.layer.name!r} saw {tuple(call.shape)} positions, and it cannot be told which of them belong to "
            f"which row of an output of shape {self.output.shape}."
        )


def _batch_axis(call: Call) -> int:
    if call.batch_axis is None:
        raise AlignmentError(
            f"The model is time-first, and {call.layer.name!r} saw as many steps as examples, so it cannot be told "
            "which axis is which. Use `batch_first=True`."
        )
    return call.batch_axis


def _rows(marks: Marks, axis: int, size: int) -> Tensor:
    """A matrix with one row for each index along `axis`."""
    marks = marks.movedim(axis, 0)
    return marks.expand(size, *marks.shape[1:]).unsqueeze(1).flatten(1)


def _is_regrouping(shape: tuple[int, ...], positions: torch.Size) -> bool:
    """Whether one shape is the other with neighbouring axes flattened."""
    products = [{math.prod(sizes[:axes]) for axes in range(len(sizes) + 1)} for sizes in (shape, positions)]
    nested = products[0] <= products[1] or products[1] <= products[0]
    return nested and math.prod(shape) == math.prod(positions)


def _is_descending(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> bool:
    """False for a transposed view."""
    steps = [] if strides is None else [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    return steps == sorted(steps, reverse=True)


def _is_after(edge: Edge, call: Call) -> bool:
    assert call.edge is not None
    return internals.creation_order(edge.node) > internals.creation_order(call.edge.node)
