"""Bound what outputs keep alive. The posterior behind a rate is often far larger than the logits."""

import threading
import weakref
from collections import OrderedDict, deque
from typing import Any

from . import internals
from .record import Call, Record

#: How much a model's forwards without gradients may keep alive, beyond the latest one.
MEMORY_LIMIT = 48 * 2**20
_BYTES_PER_CALL = 4096  # For its Python objects.

_spent: deque["weakref.ref[Call]"] = deque()


def after_backward(call: "weakref.ref[Call]") -> None:
    """A metric may still read a call whose graph is used up, so it is kept until the next forward."""
    if not internals.keeps_the_graph():
        _spent.append(call)


def release_spent() -> None:
    while _spent and not internals.in_backward():  # Checkpointing runs forwards there.
        try:
            call = _spent.popleft()()
        except IndexError:  # Another thread took it.
            return
        if call is not None:
            call.release()


class Posteriors:
    """Compiled code cannot tell when a graph is used up. Its calls share this, and the next forward empties it."""

    def __init__(self) -> None:
        self.items: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Posteriors, ()


class Retention:
    """Releases the oldest forwards without gradients, once those that are still in use pass the limit."""

    _lock = threading.RLock()

    def __init__(self) -> None:
        self._sizes: OrderedDict[weakref.ref[Record], int] = OrderedDict()
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Retention, ()

    def add(self, record: Record) -> None:
        size = sum(call.nbytes() + _BYTES_PER_CALL for call in record.calls)
        with self._lock:
            while self._sizes and self._bytes + size > MEMORY_LIMIT:
                reference, freed = self._sizes.popitem(last=False)
                self._bytes -= freed
                for call in getattr(reference(), "calls", ()):
                    call.release()
            self._sizes[weakref.ref(record, self._forget)] = size
            self._bytes += size

    def _forget(self, reference: "weakref.ref[Record]") -> None:
        with self._lock:
            self._bytes -= self._sizes.pop(reference, 0)
