"""The handle through which a program reads a dataset."""

import time
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, TypeVar, overload

from ._index import Index
from ._map import SHARD_MASK
from ._replica import Replica
from ._snapshot import Change, Snapshot

T = TypeVar("T")
D = TypeVar("D")


class Dataset(Mapping[str, T]):
    """A read-only mapping that always has the newest accepted version of a dataset.

    Any thread may read it. Two reads may see different versions, unless they share a `snapshot()`.
    """

    __slots__ = ("_replica",)

    def __init__(self, replica: Replica[T]) -> None:
        self._replica = replica

    @property
    def version(self) -> int:
        """The number of the version that is served."""
        return self.snapshot().version

    @property
    def age(self) -> float:
        """The seconds since the source was last seen to have these records."""
        confirmed_at = self._replica.copy.confirmed_at
        return time.monotonic() - confirmed_at

    @property
    def error(self) -> str | None:
        """Why the dataset is not following its source now, or None if all is well."""
        return self._replica.error

    def snapshot(self) -> Snapshot[T]:
        """Returns the version that is served. It stays the same for as long as you hold it."""
        return self._replica.copy.snapshot

    def index(self, name: str) -> Index[T]:
        """Returns one of the dataset's indexes, at the version that is served now."""
        return self.snapshot().index(name)

    def table(self, name: str) -> Snapshot[Any]:
        """Returns one of the dataset's tables, at the version that is served now."""
        return self.snapshot().table(name)

    def on_change(self, listener: Callable[[Change[T]], object]) -> Callable[[], None]:
        """Calls `listener` after each switch, and returns a function that removes it.

        Listeners run on the dataset's own thread, so the next version waits for them.
        An exception from a listener is logged.
        """
        return self._replica.add_listener(listener)

    # The reads look into the shards themselves, because a second call would double their time.

    def __getitem__(self, key: str) -> T:
        return self._replica.copy.records.shards[hash(key) & SHARD_MASK][key]

    @overload
    def get(self, key: str, /) -> T | None: ...
    @overload
    def get(self, key: str, /, default: T | D) -> T | D: ...
    def get(self, key: str, /, default: object = None) -> object:
        """Returns the record with this key, or `default`."""
        return self._replica.copy.records.shards[hash(key) & SHARD_MASK].get(key, default)

    def __contains__(self, key: object) -> bool:
        return key in self._replica.copy.records.shards[hash(key) & SHARD_MASK]

    def __iter__(self) -> Iterator[str]:
        return iter(self.snapshot())

    def __len__(self) -> int:
        return len(self.snapshot())

    def keys(self) -> KeysView[str]:
        """Returns the keys of the version that is served now."""
        return self.snapshot().keys()

    def values(self) -> ValuesView[T]:
        """Returns the records of the version that is served now."""
        return self.snapshot().values()

    def items(self) -> ItemsView[str, T]:
        """Returns the keys and records of the version that is served now."""
        return self.snapshot().items()

    def __repr__(self) -> str:
        return f"<Dataset {self._replica.name!r} at version {self.version}>"
