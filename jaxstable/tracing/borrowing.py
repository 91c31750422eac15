"""Alters the user's own objects for the length of a trace."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from jaxstable.capture import objects
from jaxstable.capture.snapshot import Snapshot
from jaxstable.capture.sources import ALL_ITEMS

lock = threading.RLock()  # two traces must not save and restore each other's alterations


@contextlib.contextmanager
def unbounded_deques(snapshot: Snapshot) -> Iterator[None]:
    """Takes the `maxlen` off each deque that the code only appends to.

    A full deque does not show how many items were appended, or whether any were. One without a bound does.
    """
    appended_to = [
        node.value
        for node in snapshot.nodes
        if type(node.value) is collections.deque and ALL_ITEMS in node.written and not (node.whole or node.children)
    ]
    if not appended_to or snapshot.obstacle:  # code that cannot be followed may read them
        yield
        return
    with lock:
        bounds = [(deque, deque.maxlen) for deque in appended_to if deque.maxlen is not None]
        try:
            for deque, _ in bounds:
                objects.set_maxlen(deque, None)
            yield
        finally:
            for deque, maxlen in bounds:
                objects.set_maxlen(deque, maxlen)
