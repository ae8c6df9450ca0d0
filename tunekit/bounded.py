"""A cache with a bound."""

import threading
from collections import OrderedDict
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_WRITING = threading.RLock()  # readers need none


class Bounded(OrderedDict[_Key, _Value]):
    """What was kept longest ago goes first. Moving it forward on each hit would cost more than a rare miss does."""

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit

    def keep(self, key: _Key, value: _Value) -> _Value:
        with _WRITING:
            self[key] = value
            self.move_to_end(key)
            if len(self) > self.limit:
                self.popitem(last=False)
        return value
