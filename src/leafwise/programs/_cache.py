"""Things that are slow to make, kept by a key."""

import collections
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Keeps the `size` values last used. Each is made once, and only its own users wait for it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._slots = collections.OrderedDict[object, tuple[threading.Lock, list[T]]]()

    def get(self, key: object, make: Callable[[], T]) -> T:
        """The value for a hashable `key`, from `make` if there is none yet."""
        with self._lock:
            slot = self._slots.pop(key, None) or (threading.Lock(), [])
            self._slots[key] = slot
            if len(self._slots) > self._size:
                self._slots.popitem(last=False)
        lock, held = slot
        with lock:
            if not held:
                held.append(make())
        return held[0]

    def clear(self) -> None:
        """Forget every value."""
        with self._lock:
            self._slots.clear()
