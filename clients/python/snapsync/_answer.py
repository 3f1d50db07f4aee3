"""The lines of a change feed's answer. A cache file has the same lines."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ._errors import AnswerError

KEY_START = b'{"key":"'
# A quote within a key has a backslash before it, so these bytes never occur within a key.
KEY_END = b'","value":'


@dataclass(frozen=True)
class Header:
    """Describes the version to which an answer leads."""

    version: int
    records: int
    full: bool
    cursor: str
    confirmed_at: float
    """When the source was last seen to have these records, on the monotonic clock."""
    deleted: bool = False

    @staticmethod
    def parse(line: bytes, written_at: float) -> Header:
        match _parse_json(line):
            case {
                "version": int(version),
                "records": int(records),
                "full": bool(full),
                "cursor": str(cursor),
                "age_seconds": int(age) | float(age),
            }:
                return Header(version, records, full, cursor, confirmed_at=written_at - age)
        raise AnswerError("the first line does not describe a version")

    def as_full_line(self) -> bytes:
        """Returns the first line of a full answer that is written now."""
        fields = {
            "version": self.version,
            "records": self.records,
            "full": True,
            "cursor": self.cursor,
            "age_seconds": round(time.monotonic() - self.confirmed_at, 3),
        }
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


@dataclass(frozen=True)
class Answer:
    header: Header
    key_lines: Iterable[bytes]
    """It gives whole lines only, and raises `AnswerError` at its end if the answer was cut."""

    @staticmethod
    def read(lines: Iterator[bytes], written_at: float) -> Answer:
        """Reads the first line now, and the others as the caller asks for them."""
        header = Header.parse(next(lines, b""), written_at)
        return Answer(header, _key_lines(lines))


def split_key_line(line: bytes) -> tuple[str, str | None]:
    """Returns the key and the record's exact text, which is None for a delete."""
    raw_key, _, rest = line[len(KEY_START) :].partition(KEY_END)
    try:
        key = json.loads(b'"%b"' % raw_key) if b"\\" in raw_key else raw_key.decode()
        if rest == b"null}\n":
            return key, None
        if rest.startswith(b"{") and rest.endswith(b"}}\n"):
            return key, rest[:-2].decode()
    except ValueError as error:
        raise AnswerError(f"a key line is damaged: {error}") from error
    raise AnswerError("a key line is damaged: it has no record")


def end_line(count: int) -> bytes:
    return b'{"end":%d}\n' % count


def _key_lines(lines: Iterator[bytes]) -> Iterator[bytes]:
    count = 0
    last_line = b""
    for line in lines:
        if not (line.startswith(KEY_START) and line.endswith(b"\n")):
            last_line = line
            break
        count += 1
        yield line

    match _parse_json(last_line):
        case {"end": end} if end == count:
            if next(lines, None) is not None:
                raise AnswerError("the answer goes on after its last line")
        case _:
            raise AnswerError(f"the last line does not count the {count} key lines before it")


def _parse_json(line: bytes) -> object:
    if not line.endswith(b"\n"):
        raise AnswerError("the answer was cut")
    try:
        return json.loads(line)
    except ValueError as error:
        raise AnswerError(f"a line is not JSON: {error}") from error
