"""The operations through which a row can be followed. Any that is not listed here is refused.

`Marks` label the elements of a tensor. They have its number of axes, and size 1 along an axis where they do not vary,
so that a wide class axis costs nothing. Boolean marks say which elements count. Integer marks say which row an
element belongs to, with −1 for none. Each rule takes the marks on an operation's result to one of its inputs.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from . import internals
from .internals import Edge

Marks = Tensor
Shape = tuple[int, ...]

UNUSED = -1


class AlignmentError(RuntimeError):
    """It cannot be proved which rates belong to which rows."""


class Step(NamedTuple):
    """One input of one operation."""

    result: Edge
    operand: int
    shape: Shape  # Of that input.

    def argument(self, name: str) -> object:
        return internals.argument(self.result.node, name)

    def axes(self, name: str = "dim") -> list[int]:
        """The axes that an argument names, counted on the input. None of them means all."""
        value = self.argument(name)
        listed = value if isinstance(value, tuple) else () if value is None else (value,)
        return [axis % len(self.shape) for axis in listed] or list(range(len(self.shape)))

    def integer(self, name: str) -> int:
        value = self.argument(name)
        assert isinstance(value, int)
        return value


def pull_back(marks: Marks, step: Step) -> Marks:
    name = internals.operation_name(step.result.node)
    rule = _RULES.get(name)
    if rule is None:
        raise AlignmentError(f"This tensor went through {name}, which is not known to keep each row in place.")
    try:
        return rule(marks, step)
    except AlignmentError as error:
        raise AlignmentError(f"The rows of this tensor cannot be followed through {name}. {error}") from None


def is_known(edge: Edge) -> bool:
    return internals.operation_name(edge.node) in _RULES


def used(marks: Marks) -> Tensor:
    return marks if marks.dtype == torch.bool else marks != UNUSED


def merge(first: Marks, second: Marks) -> Marks:
    """The marks of a tensor that is used twice."""
    return collapse(torch.stack(torch.broadcast_tensors(first, second)), [0]).squeeze(0)


def collapse(marks: Marks, axes: Iterable[int]) -> Marks:
    """One mark for all the elements along `axes`, which must not belong to different rows."""
    varying = [axis for axis in axes if marks.shape[axis] != 1]
    if not varying:
        return marks
    if marks.dtype == torch.bool:
        return marks.any(varying, keepdim=True)
    if not marks.numel():
        return marks.new_full([1 if axis in varying else size for axis, size in enumerate(marks.shape)], UNUSED)
    highest = marks.amax(varying, keepdim=True)
    if (used(marks) & (marks != highest)).any():
        raise AlignmentError("One value goes into several rows.")
    return highest


def scatter(marks: Marks, axis: int, picked: Tensor, size: int) -> Marks:
    """Undo `input.index_select(axis, picked)` for an input of `size` along that axis."""
    marks = _expand(marks, axis, len(picked))
    shape = [size if each == axis else length for each, length in enumerate(marks.shape)]
    if marks.dtype == torch.bool:
        return marks.new_zeros(shape).index_copy_(axis, picked.to(marks.device), marks)
    picked = picked.cpu()
    if len(picked.unique()) < len(picked):
        raise AlignmentError("One value is picked several times.")
    return marks.new_full(shape, UNUSED).index_copy_(axis, picked, marks)


def reshape(marks: Marks, old: Shape, new: Shape) -> Marks:
    """Reshape the marks of a tensor of shape `old`, without filling in an axis that the reshape leaves alone."""
    if old == new:
        return marks
    old_sizes, new_sizes = list(old), list(new)
    for axis, size in enumerate(old):
        if size > 1 and marks.shape[axis] == 1:
            before = math.prod(old[:axis])
            same = [each for each in range(len(new)) if new[each] == size and math.prod(new[:each]) == before]
            if same:
                old_sizes[axis] = new_sizes[same[0]] = 1
    return marks.expand(old_sizes).reshape(new_sizes)


def through_view(marks: Marks, view: Tensor, base: Tensor) -> Marks:
    """Take marks from a view to the tensor whose memory it shows. This needs no autograd graph."""
    view_axes = list(zip(view.shape, view.stride(), strict=True))
    base_axes = list(zip(base.shape, base.stride(), strict=True))
    for axis, (size, stride) in enumerate(view_axes):
        if size > 1 and marks.shape[axis] == 1 and (size, stride) in base_axes:
            base_axes[base_axes.index((size, stride))] = view_axes[axis] = (1, stride)
    shown = _addresses(view_axes) + view.storage_offset()
    held = _addresses(base_axes) + base.storage_offset()
    addresses, elements = held.flatten().sort()
    found = torch.searchsorted(addresses, shown.flatten()).clamp_max(len(addresses) - 1)
    if view.dtype != base.dtype or not torch.equal(addresses[found], shown.flatten()):
        raise AlignmentError("This view does not show the elements of the output.")
    return scatter(marks.expand(shown.shape).flatten(), 0, elements[found], held.numel()).view(held.shape)


def numbered(size: int, axis: int, ndim: int) -> Marks:
    """Integer marks that give each element its index along `axis`. They need no data, so they stay on the CPU."""
    return _positions(size).view([size if each == axis else 1 for each in range(ndim)])


def _positions(size: int) -> Tensor:
    return torch.arange(size, device="cpu")


def _addresses(axes: list[tuple[int, int]]) -> Tensor:
    terms = [numbered(size, axis, len(axes)) * stride for axis, (size, stride) in enumerate(axes)]
    return sum(terms[1:], terms[0])


def _expand(marks: Marks, axis: int, size: int) -> Marks:
    return marks.expand([size if each == axis else -1 for each in range(marks.ndim)])


def _elementwise(marks: Marks, step: Step) -> Marks:
    added = marks.ndim - len(step.shape)
    broadcast = [added + axis for axis, size in enumerate(step.shape) if size == 1]
    marks = collapse(marks, [*range(added), *broadcast])
    return marks.reshape(marks.shape[added:])


def _in_place_on_a_view(marks: Marks, step: Step) -> Marks:
    operation = internals.in_place_operation(step.result.node)
    if step.operand or operation is None or _RULES.get(internals.operation_name(operation)) is not _elementwise:
        raise AlignmentError("Part of the tensor was overwritten with other rows.")
    return marks


def _reshaped(marks: Marks, step: Step) -> Marks:
    return reshape(marks, step.result.shape, step.shape)


def _transposed(marks: Marks, step: Step) -> Marks:
    if step.argument("dim0") is None:
        return marks.t()
    return marks.transpose(step.integer("dim0"), step.integer("dim1"))


def _permuted(marks: Marks, step: Step) -> Marks:
    return marks.movedim(list(range(marks.ndim)), step.axes("dims"))


def _sliced(marks: Marks, step: Step) -> Marks:
    (axis,) = step.axes()
    size = step.shape[axis]
    if step.result.shape == step.shape:
        return marks
    window = slice(step.argument("start"), step.argument("end"), step.argument("step"))
    return scatter(marks, axis, _positions(size)[window], size)


def _selected(marks: Marks, step: Step) -> Marks:
    (axis,) = step.axes()
    size = step.shape[axis]
    index = step.result.output if step.argument("index") is None else step.integer("index")  # `unbind` has none.
    return scatter(marks.unsqueeze(axis), axis, _positions(size)[index, None], size)


def _split(marks: Marks, step: Step) -> Marks:
    (axis,) = step.axes()
    node, piece = step.result
    start = sum(Edge(node, earlier).shape[axis] for earlier in range(piece))
    return scatter(marks, axis, start + _positions(step.result.shape[axis]), step.shape[axis])


def _flipped(marks: Marks, step: Step) -> Marks:
    return marks.flip(step.axes("dims"))


def _indexed(marks: Marks, step: Step) -> Marks:
    """`x[i]`, `x[:, i]` or `x[i, j]`, with integer or Boolean tensors for neighbouring axes."""
    indices = step.argument("indices")
    if not isinstance(indices, tuple):
        raise AlignmentError("The indices were freed by `backward`.")
    first = next(axis for axis, index in enumerate(indices) if index is not None)
    tensors = indices[first:]
    if any(index is None for index in tensors):
        raise AlignmentError("The indexed axes are not neighbours.")
    last = first + sum(index.ndim if index.dtype == torch.bool else 1 for index in tensors)
    before, indexed, after = step.shape[:first], step.shape[first:last], step.shape[last:]
    size = math.prod(indexed)
    picked = _positions(size).view(indexed)[tuple(index.cpu() for index in tensors)].flatten()
    marks = reshape(marks, step.result.shape, (*before, len(picked), *after))
    return reshape(scatter(marks, first, picked, size), (*before, size, *after), step.shape)


def _index_selected(marks: Marks, step: Step) -> Marks:
    (axis,) = step.axes()
    picked = step.argument("index")
    if not isinstance(picked, Tensor):
        raise AlignmentError("The indices were freed by `backward`.")
    return scatter(marks, axis, picked.flatten().long(), step.shape[axis])


def _concatenated(marks: Marks, step: Step) -> Marks:
    (axis,) = step.axes()
    if marks.shape[axis] == 1 < step.result.shape[axis]:
        return marks
    parts = internals.inputs_of(step.result.node)
    if any(part.node is None for part in parts):
        raise AlignmentError("Part of the concatenation carries no rate.")
    start = sum(part.shape[axis] for part in parts[: step.operand])
    return marks.narrow(axis, start, step.shape[axis])


def _stacked(marks: Marks, step: Step) -> Marks:
    axis = step.integer("dim")
    return marks.select(axis, 0 if marks.shape[axis] == 1 else step.operand)


def _mixed_along_axes(marks: Marks, step: Step) -> Marks:
    return collapse(marks, step.axes())


def _reduced(marks: Marks, step: Step) -> Marks:
    if marks.ndim < len(step.shape):
        for axis in sorted(step.axes()):
            marks = marks.unsqueeze(axis)
    return marks


def _normalized(marks: Marks, step: Step) -> Marks:
    shape = step.argument("normalized_shape")
    if step.operand or not isinstance(shape, tuple):
        raise AlignmentError("The rows are the weights of a normalization.")
    return collapse(marks, range(marks.ndim - len(shape), marks.ndim))


def _matrix_product(operand: int) -> Callable[[Marks, Step], Marks]:
    def rule(marks: Marks, step: Step) -> Marks:
        if step.operand != operand:
            raise AlignmentError("Only the left factor keeps its rows.")
        return collapse(marks, [marks.ndim - 1])

    return rule


def _batched_product(marks: Marks, step: Step) -> Marks:
    return collapse(marks, [1, 2] if step.operand else [2])


def _within_examples(marks: Marks, step: Step) -> Marks:
    if step.operand:
        raise AlignmentError("The rows are the weights of a layer.")
    return collapse(marks, range(1, marks.ndim))


def _convolved(marks: Marks, step: Step) -> Marks:
    padding = step.argument("padding")
    unpadded = isinstance(padding, tuple) and not any(padding)
    pointwise = unpadded and step.result.shape[2:] == step.shape[2:]
    return collapse(marks, [1]) if pointwise and not step.operand else _within_examples(marks, step)


_ELEMENTWISE = """
    Abs Add Addcdiv Addcmul Alias Asinh Atan Celu Clamp ClampMax ClampMin Clone Copy Cos Div Elu Erf Exp Expand Expm1
    Fill Gelu Hardsigmoid Hardswish Hardtanh LeakyRelu Lerp Log Log10 Log1P Log2 LogSigmoid Logaddexp Logit MaskedFill
    Maximum Minimum Mish Mul NanToNum NativeDropout Neg Pow PreluKernel Reciprocal Relu Rsqrt Rsub Sigmoid Silu Sin
    Softplus Sqrt Sub Tanh Threshold ToCopy Where Zero
"""
_WITHIN_EXAMPLES = """
    AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D AvgPool2D AvgPool3D MaxPool2DWithIndices MaxPool3DWithIndices
    CudnnBatchNorm NativeBatchNorm NativeGroupNorm UpsampleBicubic2D UpsampleBilinear2D UpsampleLinear1D
    UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleTrilinear3D
"""
_RULES: dict[str, Callable[[Marks, Step], Marks]] = {
    name: rule
    for names, rule in [
        (_ELEMENTWISE, _elementwise),
        ("CopySlices", _in_place_on_a_view),
        ("View Reshape ReshapeAlias UnsafeView Squeeze Unsqueeze", _reshaped),
        ("T Transpose", _transposed),
        ("Permute", _permuted),
        ("Slice", _sliced),
        ("Select Unbind", _selected),
        ("Split SplitWithSizes", _split),
        ("Flip", _flipped),
        ("Index", _indexed),
        ("IndexSelect", _index_selected),
        ("Cat", _concatenated),
        ("Stack", _stacked),
        ("Softmax LogSoftmax Cumsum", _mixed_along_axes),
        ("Sum Mean Amax Amin Max Min Logsumexp Std Var LinalgVectorNorm Norm", _reduced),
        ("NativeLayerNorm", _normalized),
        ("Mm Linear", _matrix_product(operand=0)),
        ("Bmm", _batched_product),
        ("Addmm", _matrix_product(operand=1)),
        ("Convolution", _convolved),
        (_WITHIN_EXAMPLES, _within_examples),
    ]
    for name in names.split()
}
