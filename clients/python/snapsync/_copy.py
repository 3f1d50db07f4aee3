"""A version in memory, and how an answer turns it into the next one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ._answer import Answer, split_key_line
from ._errors import CALLBACK_ERRORS, AnswerError, RejectedError, SizeError, describe
from ._hashes import TextHashes
from ._map import ImmutableMap
from ._snapshot import Snapshot

T = TypeVar("T")

# A reason names at most this much of a key, so that there is room left for the cause.
MAX_KEY_BYTES_IN_REASON = 128


@dataclass(frozen=True, slots=True)
class Copy(Generic[T]):
    """All that we know of one version. Replacing it is one step, which a fork cannot split."""

    snapshot: Snapshot[T]
    records: ImmutableMap[T]
    cursor: str | None
    """It is None until a version is loaded."""
    confirmed_at: float

    @staticmethod
    def empty() -> Copy[T]:
        records: ImmutableMap[T] = ImmutableMap()
        snapshot = Snapshot(records, version=0, deleted=False)
        return Copy(snapshot, records, cursor=None, confirmed_at=0)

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
                    raise RejectedError(_decode_failure(key, error)) from error

        if header.full:
            deletes = [key for key in self.records if key not in puts and key not in unchanged]
        records = self.records.updated(puts, deletes)
        if len(records) != header.records:
            error_type = AnswerError if header.full else SizeError
            raise error_type(f"the answer leads to {len(records)} records, not {header.records}")

        snapshot = Snapshot(records, header.version, header.deleted)
        copy = Copy(snapshot, records, header.cursor, header.confirmed_at)
        return Update(copy, keys=[*puts, *deletes], text_hashes=put_hashes)


@dataclass(frozen=True)
class Update(Generic[T]):
    """A version that is built, and not yet served."""

    copy: Copy[T]
    keys: list[str]
    """The keys whose records really differ from the served ones."""
    text_hashes: dict[str, int]
    """The hashes of the records that were added or changed."""


def _decode_failure(key: str, error: BaseException) -> str:
    short_key = key.encode(errors="replace")[:MAX_KEY_BYTES_IN_REASON].decode(errors="ignore")
    return f"decode failed for key '{short_key}': {describe(error)}"
