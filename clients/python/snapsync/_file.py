"""A file that threads and forked processes can share."""

import io
import os
import weakref
from collections.abc import Iterator

BLOCK_BYTES = 256 * 1024


class SharedFile:
    """An open file that is closed when its last user drops it.

    Python's own file objects do not survive a fork: both processes would move one position, both
    would flush one buffer, and the child might inherit a held lock. This one reads by position,
    and writes its buffer only when asked to.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._buffer = bytearray()
        # The last rewrite of a cache runs at exit, and needs its files until then.
        weakref.finalize(self, os.close, descriptor).atexit = False

    def append(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= BLOCK_BYTES:
            self.flush()

    def flush(self) -> None:
        while self._buffer:
            written = os.write(self.descriptor, self._buffer)
            del self._buffer[:written]

    def lines(self) -> Iterator[bytes]:
        """Yields the lines from the start of the file, each with its line feed if it has one."""
        position = 0
        line = bytearray()
        while block := os.pread(self.descriptor, BLOCK_BYTES, position):
            position += len(block)
            for piece in io.BytesIO(block):
                if not piece.endswith(b"\n"):
                    line += piece
                elif line:
                    yield bytes(line + piece)
                    line.clear()
                else:
                    yield piece
        if line:
            yield bytes(line)
