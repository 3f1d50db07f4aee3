"""One version of a dataset, and the step from one version to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from ._index import Index, IndexData
from ._map import SHARD_MASK, ImmutableMap
from ._tables import split_by_table

T = TypeVar("T")
D = TypeVar("D")


class Snapshot(Mapping[str, T]):
    """The records of one version, in no particular order. It never changes."""

    __slots__ = ("_deleted", "_found_tables", "_indexes", "_records", "_tables", "_version")

    def __init__(
        self,
        records: ImmutableMap[str, T],
        indexes: Mapping[str, IndexData[T]],
        tables: Mapping[str, Snapshot[T]],
        version: int,
        deleted: bool,
    ) -> None:
        self._indexes = indexes
        self._records = records
        self._tables = tables
        self._found_tables: dict[str, Snapshot[T]] = {}
        self._version = version
        self._deleted = deleted

    @property
    def version(self) -> int:
        """The number of the version."""
        return self._version

    @property
    def deleted(self) -> bool:
        """Whether this version is a delete of the whole dataset. It then has no records."""
        return self._deleted

    def index(self, name: str) -> Index[T]:
        """Returns one of the indexes with which the dataset was opened."""
        if name not in self._indexes:
            raise ValueError(f"the dataset was not opened with the index {name!r}")
        return Index(self._indexes[name].groups)

    def table(self, name: str) -> Snapshot[Any]:
        """Returns one table of this version, by its keys without the table's name.

        If the dataset was opened without `tables`, the first call for a name reads all keys.
        """
        if name in self._tables:
            return self._tables[name]
        if self._tables:
            raise ValueError(f"the dataset was not opened with the table {name!r}")
        if name not in self._found_tables:
            empty: ImmutableMap[str, T] = ImmutableMap()
            records = empty.updated(split_by_table(self.items())[name])
            self._found_tables[name] = Snapshot(records, {}, {}, self._version, self._deleted)
        return self._found_tables[name]

    # The reads look into the shards themselves, because a second call would double their time.

    def __getitem__(self, key: str) -> T:
        return self._records.shards[hash(key) & SHARD_MASK][key]

    @overload
    def get(self, key: str, /) -> T | None: ...
    @overload
    def get(self, key: str, /, default: T | D) -> T | D: ...
    def get(self, key: str, /, default: object = None) -> object:
        """Returns the record with this key, or `default`."""
        return self._records.shards[hash(key) & SHARD_MASK].get(key, default)

    def __contains__(self, key: object) -> bool:
        return key in self._records.shards[hash(key) & SHARD_MASK]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return f"<Snapshot of version {self.version} with {len(self)} records>"


@dataclass(frozen=True)
class Change(Generic[T]):
    """A switch from one version to another."""

    old: Snapshot[T]
    new: Snapshot[T]
    keys: frozenset[str]
    """The keys whose records were added, changed or deleted."""
