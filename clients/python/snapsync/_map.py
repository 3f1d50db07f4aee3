"""An immutable map that shares most of its memory with the map that it was made from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import TypeVar

V = TypeVar("V")

SHARD_COUNT = 4096
SHARD_MASK = SHARD_COUNT - 1


class ImmutableMap(Mapping[str, V]):
    """A fixed number of plain dicts, of which the key's hash chooses one.

    In Python, each further level of a tree would cost as much as a whole dict lookup, so there
    is only one. A change copies the list of shards and the shards that it touches, which have
    about 250 keys each in a map of 1,000,000. The number of shards is fixed, so no change has
    to rebuild the map. Small shards also keep the garbage collector's frequent passes short,
    because those visit every entry of each new dict.
    """

    __slots__ = ("_size", "shards")

    def __init__(self, shards: list[dict[str, V]] | None = None, size: int = 0) -> None:
        # A shard never changes once it is in a map, so the empty ones can be the same dict.
        self.shards: list[dict[str, V]] = shards or [{}] * SHARD_COUNT
        self._size = size

    def __getitem__(self, key: str) -> V:
        return self.shards[hash(key) & SHARD_MASK][key]

    def __contains__(self, key: object) -> bool:
        return key in self.shards[hash(key) & SHARD_MASK]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(filter(None, self.shards))

    def __len__(self) -> int:
        return self._size

    def updated(self, puts: Mapping[str, V], deletes: Iterable[str] = ()) -> ImmutableMap[V]:
        """Returns a map with these changes. It ignores deletes of absent keys."""
        shards = self.shards.copy()
        copied: list[int] = []

        def writable_shard(key: str) -> dict[str, V]:
            index = hash(key) & SHARD_MASK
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
