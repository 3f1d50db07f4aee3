"""A version in memory, and how an answer turns it into the next one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ._answer import Answer, split_key_line
from ._errors import CALLBACK_ERRORS, AnswerError, RejectedError, SizeError, describe_record_failure
from ._hashes import TextHashes
from ._index import IndexData, IndexFunctions
from ._map import ImmutableMap
from ._snapshot import Snapshot

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Copy(Generic[T]):
    """All that we know of one version. Replacing it is one step, which a fork cannot split."""

    snapshot: Snapshot[T]
    records: ImmutableMap[str, T]
    indexes: dict[str, IndexData[T]]
    cursor: str | None
    """It is None until a version is loaded."""
    confirmed_at: float

    @staticmethod
    def empty(functions: IndexFunctions[T]) -> Copy[T]:
        records: ImmutableMap[str, T] = ImmutableMap()
        indexes = {name: IndexData(name, function) for name, function in functions.items()}
        snapshot = Snapshot(records, indexes, version=0, deleted=False)
        return Copy(snapshot, records, indexes, cursor=None, confirmed_at=0)

    def prepare(self, answer: Answer, decode: Callable[[str], T], known: TextHashes) -> Update[T]:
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
                    puts[key] = decode(text)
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

        indexes = {name: index.updated(puts, deletes) for name, index in self.indexes.items()}
        snapshot = Snapshot(records, indexes, header.version, header.deleted)
        copy = Copy(snapshot, records, indexes, header.cursor, header.confirmed_at)
        return Update(copy, keys=[*puts, *deletes], text_hashes=put_hashes)


@dataclass(frozen=True)
class Update(Generic[T]):
    """A version that is built, and not yet served."""

    copy: Copy[T]
    keys: list[str]
    """The keys whose records really differ from the served ones."""
    text_hashes: dict[str, int]
    """The hashes of the records that were added or changed."""
