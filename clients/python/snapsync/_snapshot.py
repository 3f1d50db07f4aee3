"""One version of a dataset, and the step from one version to the next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar, overload

from ._index import Index, IndexData
from ._map import SHARD_MASK, ImmutableMap

T = TypeVar("T")
D = TypeVar("D")


class Snapshot(Mapping[str, T]):
    """The records of one version, in no particular order. It never changes."""

    __slots__ = ("_deleted", "_indexes", "_records", "_version")

    def __init__(
        self,
        records: ImmutableMap[str, T],
        indexes: Mapping[str, IndexData[T]],
        version: int,
        deleted: bool,
    ) -> None:
        self._indexes = indexes
        self._records = records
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
