"""The program's own indexes, which group the records by the value of a function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Generic, TypeVar

from ._errors import CALLBACK_ERRORS, RejectedError, describe_record_failure
from ._map import ImmutableMap

T = TypeVar("T")

IndexFunctions = Mapping[str, Callable[[T], Hashable | None]]


class Index(Generic[T]):
    """One index at one version. It never changes."""

    __slots__ = ("_groups",)
    # Without this, a loop or `in` would try `index[0]`, `index[1]` and so on for ever.
    __iter__ = None

    def __init__(self, groups: ImmutableMap[Hashable, ImmutableMap[str, T]]) -> None:
        self._groups = groups

    def __getitem__(self, value: Hashable) -> Mapping[str, T]:
        """Returns the records that have this value, by key. There may be none."""
        return MappingProxyType(self._groups.get(value, {}))


class IndexData(Generic[T]):
    """What it takes to bring an index from one version to the next."""

    def __init__(self, name: str, function: Callable[[T], Hashable | None]) -> None:
        self._name = name
        self._function = function
        self.groups: ImmutableMap[Hashable, ImmutableMap[str, T]] = ImmutableMap.small()
        # The function is not asked again for an old record, because it might answer differently.
        self._values: ImmutableMap[str, Hashable] = ImmutableMap.small()

    def updated(self, puts: Mapping[str, T], deletes: list[str]) -> IndexData[T]:
        """Returns the index after these changes to the records."""
        removed: defaultdict[Hashable, list[str]] = defaultdict(list)
        added: defaultdict[Hashable, dict[str, T]] = defaultdict(dict)
        values: dict[str, Hashable] = {}
        for key, record in puts.items():
            try:
                if (value := self._function(record)) is not None:
                    # This also fails if the value cannot be hashed.
                    added[value][key] = record
                    values[key] = value
            except CALLBACK_ERRORS as error:
                reason = describe_record_failure(f"index '{self._name}'", key, error)
                raise RejectedError(reason) from error

        indexed_before = [key for key in (*puts, *deletes) if key in self._values]
        for key in indexed_before:
            if key not in added.get(self._values[key], ()):
                removed[self._values[key]].append(key)

        empty: ImmutableMap[str, T] = ImmutableMap.small()
        groups = {
            value: self.groups.get(value, empty).updated(added[value], removed[value])
            for value in {*added, *removed}
        }
        emptied = [value for value, group in groups.items() if not group]

        result = IndexData(self._name, self._function)
        result.groups = self.groups.updated(groups, emptied)
        result._values = self._values.updated(values, set(indexed_before) - values.keys())
        return result
