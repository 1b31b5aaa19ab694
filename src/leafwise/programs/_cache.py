"""Things that are slow to make, kept by a key."""

import collections
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Keeps the `size` values last used. Each is made once, and only its own users wait for it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._slots = collections.OrderedDict[object, tuple[threading.Lock, list[T]]]()
        _caches.add(self)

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

    def _unlock(self) -> None:
        self._lock = threading.Lock()
        for key, (_, held) in list(self._slots.items()):
            self._slots[key] = threading.Lock(), held


def _unlock_all() -> None:
    """A forked process lacks the threads that held locks, and would wait for them for ever."""
    for cache in _caches:
        cache._unlock()


_caches = weakref.WeakSet[Cache[Any]]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
