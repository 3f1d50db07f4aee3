"""The thread that keeps one replica up to date, by asking nodes for changes."""

from __future__ import annotations

import math
import random
import secrets
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any

from ._answer import Answer, Header
from ._connection import Connection, read_error
from ._errors import AnswerError, LoadError, SizeError, describe, log
from ._options import Node, Options
from ._replica import Replica

# A connection is dead if it is silent for this much longer than the node was asked to wait.
SILENCE_SECONDS = 5.0
FIRST_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 5.0
# How long a start with a cache file waits for the nodes.
CACHED_START_SECONDS = 2.0
LEAVE_SECONDS = 1.0
# A forked child that only runs another program is gone before it asks a node anything.
FORK_DELAY_SECONDS = 0.1
MAX_REASON_BYTES = 300
REFUSALS = (400, 401, 403, 404)

# The program's own seeded sequence is left alone, and forked children do not draw alike.
_random = random.SystemRandom()


@dataclass(frozen=True)
class Failure:
    """Why a node cannot be used for now."""

    cause: str
    is_refusal: bool = False


class Follower:
    """Follows the nodes in one process. A forked child makes a new one for the same replica."""

    def __init__(self, options: Options, replica: Replica[Any], delay: float = 0) -> None:
        self.replica = replica
        self._options = options
        self._instance = secrets.token_hex(8)
        self._connection: Connection | None = None
        self._visited: list[Node] = []
        self._failures: dict[Node, Failure] = {}
        self._failures_in_a_row = 0
        self._needs_full_answer = False
        self._leaving = False
        # This is set when the first load has succeeded, or when it is useless to wait for it.
        self._first_load_ended = threading.Event()
        self.reports_leaving = True
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(delay,), name=f"snapsync-{replica.name}", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def wait_until_loaded(self, timeout: float, *, cached: bool) -> None:
        """Returns once a version can be served, or raises `LoadError`."""
        limit = CACHED_START_SECONDS if cached else threading.TIMEOUT_MAX
        has_ended = self._first_load_ended.wait(min(timeout, limit))
        if self._stopping.is_set():
            raise LoadError(f"cannot load {self.replica.name}: the client is closed")
        if self.replica.loaded and not self._all_refused():
            if not has_ended and not self.replica.error:
                self.replica.failure = "no node has answered yet"
            return

        causes = [str(self.replica.rejection)] if self.replica.rejection else []
        for node in self._options.nodes:
            if failure := self._failures.get(node):
                causes.append(f"{node.url}: {failure.cause}")
            elif not self.replica.rejection:
                causes.append(f"{node.url}: no whole answer yet")
        raise LoadError(f"cannot load {self.replica.name}: {'; '.join(causes)}")

    def stop(self) -> None:
        """Ends the request in flight. The thread then tells the nodes that we are leaving."""
        self.replica.closed = True
        self._stopping.set()
        self._first_load_ended.set()
        connection = self._connection
        if connection and not self._leaving:
            connection.abort()

    def join(self, deadline: float) -> None:
        """Waits for the thread after `stop`, unless the caller is a listener on that thread."""
        if self._thread is not threading.current_thread():
            self._thread.join(deadline - time.monotonic())
            if self._connection:
                self._connection.abort()
            self._thread.join(0.1)
        if self.replica.cache:
            self.replica.cache.close()

    def abandon(self) -> None:
        """Drops, in a forked child, what belongs to the parent. It touches no inherited lock."""
        # If a listener forked, the child has this follower's thread, which must end quietly.
        self._stopping = threading.Event()
        self._stopping.set()
        self._first_load_ended = threading.Event()
        self._visited = []
        if self._connection:
            self._connection.abandon()
        if self.replica.cache:
            self.replica.cache.reset_thread()

    def successor(self) -> Follower:
        """Returns the follower that takes over in a forked child."""
        follower = Follower(self._options, self.replica, delay=FORK_DELAY_SECONDS)
        # The fork may have come between a switch and its note in the cache.
        if self.replica.cache and self.replica.cache.cursor:
            follower._needs_full_answer = self.replica.cache.cursor != self.replica.copy.cursor
        return follower

    def _run(self, delay: float) -> None:
        nodes = self._options.nodes
        index = _random.randrange(len(nodes))
        while not self._stopping.wait(delay):
            node = nodes[index % len(nodes)]
            failure = self._follow(node)
            if failure and not self._stopping.is_set():
                self._note_failure(node, failure)
            index += 1
            rounds = min(self._failures_in_a_row // len(nodes), 10)
            delay = _random.uniform(0, min(FIRST_BACKOFF_SECONDS * 2**rounds, MAX_BACKOFF_SECONDS))
        if self.reports_leaving:
            self._leave()

    def _follow(self, node: Node) -> Failure | None:
        """Asks one node for changes until it fails, or until we stop."""
        self._visited = [node, *(other for other in self._visited if other is not node)]
        self._connection = Connection(node, self._options.token)
        # The first request does not wait, so that we learn at once whether the node is stale.
        wait = 0.0
        with closing(self._connection) as connection:
            while not self._stopping.is_set():
                try:
                    if failure := self._poll(connection, wait):
                        return failure
                except SizeError as error:
                    self._needs_full_answer = True
                    return Failure(describe(error))
                except BaseException as error:  # Nothing may end this thread but `stop`.
                    return Failure(describe(error))
                wait = self._options.wait
        return None

    def _poll(self, connection: Connection, wait: float) -> Failure | None:
        replica = self.replica
        route = f"datasets/{replica.name}/changes"
        asked_at = time.monotonic()
        cursors_before = (replica.copy.cursor, replica.rejection)
        query = self._query(wait)

        with connection.ask("GET", route, query, wait + SILENCE_SECONDS) as response:
            if response.status == HTTPStatus.OK:
                answer = Answer.read(connection.lines(response), time.monotonic())
                if not answer.header.full and "since" not in query:
                    raise AnswerError("the node sent changes instead of all records")
                self._apply(answer)
            elif response.status == HTTPStatus.NO_CONTENT:
                replica.confirm(response.getheader("Snapsync-Cursor", ""), _confirmed_at(response))
            else:
                code, cause = read_error(response)
                if code == "bad_request" and "since" in query:
                    # The cursor may come from a damaged cache file.
                    self._needs_full_answer = True
                    return None
                if code != "deleted" or not replica.loaded:
                    return Failure(cause, is_refusal=response.status in REFUSALS)
                self._apply_delete(_deleted_version(response))
            if stale := response.getheader("Snapsync-Stale"):
                return Failure(f"the node is stale ({stale})")

        self._note_success(connection.node)
        if wait and cursors_before == (replica.copy.cursor, replica.rejection):
            # A node or a proxy that does not wait must not make us spin.
            self._stopping.wait(asked_at + FIRST_BACKOFF_SECONDS - time.monotonic())
        return None

    def _apply(self, answer: Answer) -> None:
        was_loaded = self.replica.loaded
        self.replica.apply(answer)
        if self.replica.copy.cursor == answer.header.cursor:
            self._needs_full_answer = False
        if self.replica.loaded and not was_loaded:
            self._failures = {}
            self.replica.failure = None
            self._first_load_ended.set()

    def _apply_delete(self, header: Header) -> None:
        rejection = self.replica.rejection
        if header.cursor == self.replica.copy.cursor:
            self.replica.confirm(header.cursor, header.confirmed_at)
        elif not rejection or header.cursor != rejection.cursor:
            self._apply(Answer(header, key_lines=()))

    def _query(self, wait: float) -> dict[str, str | bytes]:
        query: dict[str, str | bytes] = {"wait": f"{math.ceil(wait * 1000)}ms", **self._identity()}
        if self.replica.copy.cursor and not self._needs_full_answer:
            query["since"] = self.replica.copy.cursor
        if rejection := self.replica.rejection:
            reason = rejection.reason.encode(errors="replace")[:MAX_REASON_BYTES]
            query["rejected"] = rejection.cursor
            query["reason"] = reason.decode(errors="ignore")
        return query

    def _identity(self) -> dict[str, str]:
        name = self._options.name
        return {"client": name, "instance": self._instance} if name else {}

    def _note_success(self, node: Node) -> None:
        if self._failures_in_a_row:
            log.info("%s: following %s", self.replica.name, node.url)
        self._failures_in_a_row = 0
        self._failures.pop(node, None)
        self.replica.failure = None
        if self.replica.loaded:
            self._first_load_ended.set()

    def _note_failure(self, node: Node, failure: Failure) -> None:
        if token := self._options.token:
            # A proxy may repeat the request's headers in its answer.
            failure = Failure(failure.cause.replace(token, "[token]"), failure.is_refusal)
        if failure != self._failures.get(node):
            log.warning("%s: %s: %s", self.replica.name, node.url, failure.cause)
        self._failures_in_a_row += 1
        self._failures[node] = failure
        self.replica.failure = f"{node.url}: {failure.cause}"
        all_failed = len(self._failures) == len(self._options.nodes)
        if self._all_refused() or (all_failed and self.replica.loaded):
            self._first_load_ended.set()

    def _all_refused(self) -> bool:
        failures = map(self._failures.get, self._options.nodes)
        return all(failure and failure.is_refusal for failure in failures)

    def _leave(self) -> None:
        """Tells the nodes that know our name, the latest first, not to wait for us."""
        self._leaving = True
        deadline = time.monotonic() + LEAVE_SECONDS
        route = f"datasets/{self.replica.name}/clients"
        for node in self._visited if self._options.name else ():
            timeout = deadline - time.monotonic()
            if timeout <= 0:
                return
            self._connection = Connection(node, self._options.token)
            with closing(self._connection) as connection, suppress(OSError, HTTPException):
                connection.ask("DELETE", route, self._identity(), timeout).close()


def _confirmed_at(response: HTTPResponse) -> float:
    return time.monotonic() - float(_required_header(response, "Snapsync-Age"))


def _deleted_version(response: HTTPResponse) -> Header:
    return Header(
        version=int(_required_header(response, "Snapsync-Version")),
        records=0,
        full=True,
        cursor=_required_header(response, "Snapsync-Cursor"),
        confirmed_at=_confirmed_at(response),
        deleted=True,
    )


def _required_header(response: HTTPResponse, name: str) -> str:
    value = response.getheader(name)
    if value is None:
        raise AnswerError(f"the answer lacks the header {name}")
    return value
