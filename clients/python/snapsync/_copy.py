"""A version in memory, and how an answer turns it into the next one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ._answer import Answer, Header, split_key_line
from ._errors import CALLBACK_ERRORS, AnswerError, RejectedError, SizeError, describe_record_failure
from ._hashes import TextHashes
from ._index import IndexData, IndexFunctions
from ._map import ImmutableMap
from ._snapshot import Snapshot
from ._tables import TableDecoders, split_by_table, table_of

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Copy(Generic[T]):
    """All that we know of one version. Replacing it is one step, which a fork cannot split."""

    snapshot: Snapshot[T]
    records: ImmutableMap[str, T]
    indexes: dict[str, IndexData[T]]
    tables: dict[str, Copy[T]]
    cursor: str | None
    """It is None until a version is loaded."""
    confirmed_at: float

    @staticmethod
    def empty(functions: IndexFunctions[T], table_names: Iterable[str] = ()) -> Copy[T]:
        records: ImmutableMap[str, T] = ImmutableMap()
        table_functions = split_by_table(functions.items())
        tables = {name: Copy.empty(table_functions[name]) for name in table_names}
        own_functions = {} if tables else functions
        indexes = {name: IndexData(name, function) for name, function in own_functions.items()}
        views = {name: table.snapshot for name, table in tables.items()}
        snapshot = Snapshot(records, indexes, views, version=0, deleted=False)
        return Copy(snapshot, records, indexes, tables, cursor=None, confirmed_at=0)

    def prepare(
        self,
        answer: Answer,
        decode: Callable[[str], T],
        table_decoders: TableDecoders,
        known: TextHashes,
    ) -> Update[T]:
        """Builds the version to which the answer leads, beside this one."""
        header = answer.header
        puts: dict[str, T] = {}
        put_hashes: dict[str, int] = {}
        deletes: list[str] = []
        unchanged: set[str] = set()

        lines = iter(answer.key_lines)
        for line in lines:
            key, text = split_key_line(line)
            if text is None:
                if key in self.records:
                    deletes.append(key)
            elif hash(text) == known.get(key):
                unchanged.add(key)
            else:
                put_hashes[key] = hash(text)
                try:
                    table = table_of(key) if table_decoders else None
                    puts[key] = (table_decoders.get(table, decode) if table else decode)(text)
                except CALLBACK_ERRORS as error:
                    # Only a whole answer counts as a rejection. A cut one raises in this loop.
                    for _ in lines:
                        pass
                    raise RejectedError(describe_record_failure("decode", key, error)) from error

        if header.full:
            deletes = [key for key in self.records if key not in puts and key not in unchanged]
        records = self.records.updated(puts, deletes)
        if len(records) != header.records:
            error_type = AnswerError if header.full else SizeError
            raise error_type(f"the answer leads to {len(records)} records, not {header.records}")

        copy = self._next(header, records, puts, deletes)
        return Update(copy, keys=[*puts, *deletes], text_hashes=put_hashes)

    def _next(
        self, header: Header, records: ImmutableMap[str, T], puts: dict[str, T], deletes: list[str]
    ) -> Copy[T]:
        """Returns the version with these records, which already have the puts and deletes."""
        indexes = {name: index.updated(puts, deletes) for name, index in self.indexes.items()}
        tables = self._next_tables(header, puts, deletes) if self.tables else {}
        views = {name: table.snapshot for name, table in tables.items()}
        snapshot = Snapshot(records, indexes, views, header.version, header.deleted)
        return Copy(snapshot, records, indexes, tables, header.cursor, header.confirmed_at)

    def _next_tables(
        self, header: Header, puts: dict[str, T], deletes: list[str]
    ) -> dict[str, Copy[T]]:
        table_puts = split_by_table(puts.items())
        table_deletes = split_by_table((key, None) for key in deletes)
        tables = {}
        for name, table in self.tables.items():
            records = table.records.updated(table_puts[name], table_deletes[name])
            tables[name] = table._next(header, records, table_puts[name], [*table_deletes[name]])
        return tables


@dataclass(frozen=True)
class Update(Generic[T]):
    """A version that is built, and not yet served."""

    copy: Copy[T]
    keys: list[str]
    """The keys whose records really differ from the served ones."""
    text_hashes: dict[str, int]
    """The hashes of the records that were added or changed."""
