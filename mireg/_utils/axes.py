"""Which axis of an output has the classes."""

import math
from collections.abc import Sequence


def class_axis(
    shape: Sequence[int],
    strides: Sequence[int],
    predictions: Sequence[int],
    classes_last: bool = True,
    classes: int | None = None,
) -> int | None:
    """The axis without which an output has one entry for each prediction. None if it has one already.

    Args:
        shape: Of the output.
        strides: Of the output.
        predictions: The shape of the targets, or of the positions that the head saw.
        classes_last: Whether the head is a linear layer and not a convolution. It settles what the shapes leave open.
        classes: Their number, if it is known.
    """
    if len(shape) < 2 or tuple(shape) == tuple(predictions):
        return None
    axes = [axis for axis in range(1, len(shape)) if shape[axis] == classes] or range(1, len(shape))
    others = {axis: (*shape[:axis], *shape[axis + 1 :]) for axis in axes}
    fitting = [axis for axis in axes if others[axis] == tuple(predictions)]
    fitting = fitting or [axis for axis in axes if math.prod(others[axis]) == math.prod(predictions)] or list(axes)
    return min(reversed(fitting), key=lambda axis: strides[axis]) if classes_last else fitting[0]
