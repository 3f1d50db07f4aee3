"""A version in memory, and how an answer turns it into the next one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ._answer import Answer, split_key_line
from ._errors import CALLBACK_ERRORS, AnswerError, RejectedError, SizeError, describe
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
    text_hashes: ImmutableMap[int]
    """Shows which records of an answer we have already, so that they are not decoded again."""
    cursor: str | None
    """Is None until a version is loaded."""
    confirmed_at: float

    @staticmethod
    def empty() -> Copy[T]:
        records: ImmutableMap[T] = ImmutableMap()
        snapshot = Snapshot(records, version=0, deleted=False)
        return Copy(snapshot, records, ImmutableMap(), cursor=None, confirmed_at=0)

    def updated(self, answer: Answer, decode: Callable[[str], T]) -> tuple[Copy[T], list[str]]:
        """Returns the version to which the answer leads, and the keys that really differ."""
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
            elif hash(text) == self.text_hashes.find(key):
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

        copy = Copy(
            snapshot=Snapshot(records, header.version, header.deleted),
            records=records,
            text_hashes=self.text_hashes.updated(put_hashes, deletes),
            cursor=header.cursor,
            confirmed_at=header.confirmed_at,
        )
        return copy, [*puts, *deletes]


def _decode_failure(key: str, error: BaseException) -> str:
    short_key = key.encode(errors="replace")[:MAX_KEY_BYTES_IN_REASON].decode(errors="ignore")
    return f"decode failed for key '{short_key}': {describe(error)}"
