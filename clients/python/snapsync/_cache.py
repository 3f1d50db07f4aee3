"""Keeps the served version in a file, from which a program can start while the nodes are down.

Records are decoded in memory, so their text is not there to write. A version is therefore kept
as an open file with an earlier version, and the lines that have changed since.
"""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ._answer import Answer, Header, end_line, split_key_line
from ._errors import AnswerError, describe, log
from ._file import SharedFile
from ._map import ImmutableMap

MIN_PAUSE_SECONDS = 1.0
# The pause after a rewrite is this many times as long as the rewrite.
PAUSE_FACTOR = 10
# A temporary file of this age was left by a process that was killed.
ABANDONED_AFTER_SECONDS = 600


class Recording:
    """Keeps the lines of an answer as they are read: a full one on disk, and changes in memory."""

    def __init__(self, cache_path: Path, answer: Answer) -> None:
        self.file: SharedFile | None = None
        self.changed: dict[str, bytes] = {}
        self.error: OSError | None = None
        if answer.header.deleted:
            self.answer = answer
        elif answer.header.full:
            self.answer = replace(answer, key_lines=self._copy_to_file(cache_path, answer))
        else:
            self.answer = replace(answer, key_lines=self._copy_to_memory(answer.key_lines))

    def _copy_to_memory(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            key, _ = split_key_line(line)
            self.changed[key] = line
            yield line

    def _copy_to_file(self, cache_path: Path, answer: Answer) -> Iterator[bytes]:
        try:
            path, self.file = _create_beside(cache_path)
            # Without a name, the file disappears however the download or the process ends.
            path.unlink()
        except OSError as error:
            self.error = error

        self._write(answer.header.as_full_line())
        for line in answer.key_lines:
            self._write(line)
            yield line
        self._write(end_line(answer.header.records), flush=True)

    def _write(self, line: bytes, *, flush: bool = False) -> None:
        if self.file is None:
            return
        try:
            self.file.append(line)
            if flush:
                self.file.flush()
        except OSError as error:
            self.file = None
            self.error = error


@dataclass(frozen=True)
class Contents:
    """The text of one version."""

    header: Header
    base: SharedFile | None
    """An earlier version as a full answer, or None if that version was a delete."""
    base_cursor: str
    changed: ImmutableMap[str, bytes] = field(default_factory=ImmutableMap)

    def lines(self) -> Iterator[bytes]:
        """Yields the version as a full answer."""
        yield self.header.as_full_line()
        count = 0
        for line in self._key_lines():
            count += 1
            yield line
        if count != self.header.records:
            raise AnswerError(f"it would have {count} records, not {self.header.records}")
        yield end_line(count)

    def _key_lines(self) -> Iterator[bytes]:
        if self.base:
            base = Answer.read(self.base.lines(), written_at=0)
            if base.header.cursor != self.base_cursor:
                raise AnswerError("another program has written into the file")
            if self.changed:
                lines = base.key_lines
                yield from (line for line in lines if split_key_line(line)[0] not in self.changed)
            else:
                yield from base.key_lines
        yield from (line for line in self.changed.values() if split_key_line(line)[1] is not None)


class Cache:
    """The cache file of one handle, and the thread that rewrites it."""

    def __init__(self, folder: Path, dataset: str) -> None:
        self.path = folder / f"{dataset}.ndjson"
        self._contents: Contents | None = None
        self.reset_thread()

    @property
    def cursor(self) -> str | None:
        """The version whose text we have, if any."""
        contents = self._contents
        return contents.header.cursor if contents else None

    def reset_thread(self) -> None:
        """Starts with no thread and no held lock, as a forked child must."""
        self._condition = threading.Condition()
        self._thread: threading.Thread | None = None
        self._unwritten: Contents | None = None
        self._closed = False

    def read(self) -> tuple[SharedFile, Answer]:
        file = SharedFile(os.open(self.path, os.O_RDONLY))
        file_age = max(0, time.time() - os.fstat(file.descriptor).st_mtime)
        answer = Answer.read(file.lines(), written_at=time.monotonic() - file_age)
        if not answer.header.full:
            raise AnswerError("it is not a full answer")
        return file, answer

    def resume(self, file: SharedFile, header: Header) -> None:
        """Notes that the file from `read` was accepted, so that changes can build on it."""
        self._contents = Contents(header, file, header.cursor)

    def save(self, recording: Recording) -> None:
        """Has the thread write a version that was accepted."""
        header = recording.answer.header
        with self._condition:
            if self._closed:
                return
            if recording.error:
                log.warning("cannot write %s: %s", self.path, describe(recording.error))
                self._contents = None
            elif header.full:
                self._contents = Contents(header, recording.file, header.cursor)
            elif self._contents:
                changed = self._contents.changed.updated(recording.changed)
                self._contents = replace(self._contents, header=header, changed=changed)
            self._unwritten = self._contents
            self._condition.notify()

            if self._thread is None:
                name = f"snapsync-cache-{self.path.stem}"
                self._thread = threading.Thread(target=self._run, name=name, daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Writes what is still unwritten, and ends the thread."""
        with self._condition:
            self._closed = True
            self._condition.notify()
        if self._thread:
            self._thread.join()
        self._contents = None

    def _run(self) -> None:
        _remove_abandoned_files(self.path)
        while contents := self._take_unwritten():
            started_at = time.monotonic()
            try:
                self._write(contents)
            except (OSError, AnswerError) as error:
                log.warning("cannot write %s: %s", self.path, describe(error))
            del contents  # This frees the disk space of the old file.
            pause = max(MIN_PAUSE_SECONDS, PAUSE_FACTOR * (time.monotonic() - started_at))
            with self._condition:
                self._condition.wait_for(self._is_urgent, timeout=pause)

    def _take_unwritten(self) -> Contents | None:
        with self._condition:
            self._condition.wait_for(lambda: self._unwritten or self._closed)
            contents = self._contents if self._unwritten else None
            self._unwritten = None
            return contents

    def _is_urgent(self) -> bool:
        return self._closed or bool(self._unwritten and self._unwritten.header.deleted)

    def _write(self, written: Contents) -> None:
        if written.header.deleted:
            self.path.unlink(missing_ok=True)
            return
        file = _replace_file(self.path, written.lines())

        # The new file becomes the base, and only the lines that came meanwhile stay in memory.
        with self._condition:
            newest = self._contents
            if newest and newest.base_cursor == written.base_cursor:
                saved = (
                    key for key, line in written.changed.items() if newest.changed.get(key) is line
                )
                changed = newest.changed.updated({}, saved)
                self._contents = Contents(newest.header, file, written.header.cursor, changed)


def _create_beside(path: Path) -> tuple[Path, SharedFile]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")
    return temporary, SharedFile(os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))


def _replace_file(path: Path, lines: Iterable[bytes]) -> SharedFile:
    temporary, file = _create_beside(path)
    try:
        started_at = time.time()
        for line in lines:
            file.append(line)
        file.flush()
        # The age in the first line counts from the start of the writing.
        os.utime(temporary, (started_at, started_at))
        os.fsync(file.descriptor)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return file


def _remove_abandoned_files(path: Path) -> None:
    with suppress(OSError):
        for temporary in path.parent.glob(f".{path.name}.*.tmp"):
            if time.time() - temporary.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                temporary.unlink()
