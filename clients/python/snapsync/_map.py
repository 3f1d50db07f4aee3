"""An immutable map that shares most of its memory with the map that it was made from."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

SHARD_COUNT = 4096
SHARD_MASK = SHARD_COUNT - 1
# A small map gets this many times as many shards once they hold more than the limit on average.
SHARD_GROWTH = 64
SHARD_SIZE_LIMIT = 128


class ImmutableMap(Mapping[K, V]):
    """A list of plain dicts, of which the key's hash chooses one.

    In Python, each further level of a tree would cost as much as a whole dict lookup, so there
    is only one. A change copies the list of shards and the shards that it touches, which have
    about 250 keys each in a map of 1,000,000. The number of shards stops at `SHARD_COUNT`, so no
    change has to rebuild a large map. Small shards also keep the garbage collector's frequent
    passes short, because those visit every entry of each new dict.
    """

    __slots__ = ("_size", "shards")

    def __init__(self, shards: list[dict[K, V]] | None = None, size: int = 0) -> None:
        # A shard never changes once it is in a map, so the empty ones can be the same dict.
        self.shards: list[dict[K, V]] = shards or [{}] * SHARD_COUNT
        self._size = size

    @staticmethod
    def small() -> ImmutableMap[K, V]:
        """Returns an empty map that starts with one shard, instead of `SHARD_COUNT`."""
        return ImmutableMap([{}])

    def __getitem__(self, key: K) -> V:
        return self.shards[hash(key) % len(self.shards)][key]

    def __contains__(self, key: object) -> bool:
        return key in self.shards[hash(key) % len(self.shards)]

    def __iter__(self) -> Iterator[K]:
        return chain.from_iterable(filter(None, self.shards))

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return repr(dict(self))

    def updated(self, puts: Mapping[K, V], deletes: Iterable[K] = ()) -> ImmutableMap[K, V]:
        """Returns a map with these changes. It ignores deletes of absent keys."""
        count = len(self.shards)
        if count < SHARD_COUNT and self._size + len(puts) > count * SHARD_SIZE_LIMIT:
            wider: ImmutableMap[K, V] = ImmutableMap([{}] * (count * SHARD_GROWTH))
            return wider.updated({**self, **puts}, deletes)

        shards = self.shards.copy()
        copied: list[int] = []

        def writable_shard(key: K) -> dict[K, V]:
            index = hash(key) % count
            if shards[index] is self.shards[index]:
                shards[index] = shards[index].copy()
                copied.append(index)
            return shards[index]

        for key, value in puts.items():
            writable_shard(key)[key] = value
        for key in deletes:
            writable_shard(key).pop(key, None)

        growth = sum(len(shards[index]) - len(self.shards[index]) for index in copied)
        return ImmutableMap(shards, self._size + growth)
