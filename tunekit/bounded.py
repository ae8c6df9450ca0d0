"""A cache with a bound."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Bounded(dict[_Key, _Value]):
    """A dictionary that starts afresh when it is full, so that neither reading nor writing needs a lock."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def keep(self, key: _Key, value: _Value) -> _Value:
        if len(self) >= self.limit:
            self.clear()
        self[key] = value
        return value
