"""An HTTP connection to one node, which another thread can end at any moment."""

import gzip
import io
import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http.client import HTTPS_PORT, HTTPConnection, HTTPResponse
from urllib.parse import quote, urlencode

from ._options import Node

BLOCK_BYTES = 64 * 1024
MAX_ERROR_BYTES = 16 * 1024


class Connection(HTTPConnection):
    """Adds to the standard connection a socket that can be reached even while it connects."""

    def __init__(self, node: Node, token: str | None) -> None:
        super().__init__(node.host, node.port)
        if node.tls:
            self.default_port = HTTPS_PORT
        self.node = node
        self._headers = {"Accept-Encoding": "gzip"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        # The base class forgets its socket while the last answer on it is still being read.
        self._socket: socket.socket | None = None
        self._aborted = False

    def ask(
        self, method: str, route: str, query: Mapping[str, str | bytes], timeout: float
    ) -> HTTPResponse:
        """Sends a request. Each later step fails if the node is silent for `timeout` seconds."""
        self.timeout = timeout
        if self.sock:
            self.sock.settimeout(timeout)
        target = f"{self.node.path_prefix}/v1/{route}?{urlencode(query, quote_via=quote)}"
        self.request(method, target, headers=self._headers)
        return self.getresponse()

    def lines(self, response: HTTPResponse) -> Iterator[bytes]:
        """Yields the lines of the body, each with its line feed if it has one."""
        reader = io.BufferedReader(_body(response), BLOCK_BYTES)
        while lines := reader.readlines(BLOCK_BYTES):
            self._check_not_aborted()
            yield from lines

    def connect(self) -> None:
        *others, last = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        for family, _, _, _, address in others:
            with suppress(OSError):
                self._connect_to(family, address)
                return
        family, _, _, _, address = last
        self._connect_to(family, address)

    def abort(self) -> None:
        """Makes the request in flight fail at once. Any thread may call it."""
        self._aborted = True
        if self._socket:
            with suppress(OSError):
                # A TLS socket's own method would also turn its encryption off.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def abandon(self) -> None:
        """Closes a forked child's copy of the socket, which the parent goes on using.

        It sends nothing, and avoids the answer's buffer, whose lock the parent's thread may hold.
        """
        self._aborted = True
        if self._socket and self._socket.fileno() >= 0:
            os.close(self._socket.detach())

    def _connect_to(self, family: int, address: tuple[object, ...]) -> None:
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        try:
            self._check_not_aborted()
            self._socket.settimeout(self.timeout)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.connect(address)
            if self.node.tls:
                self._socket = self.node.tls.wrap_socket(
                    self._socket, server_hostname=self.host, do_handshake_on_connect=False
                )
                self._check_not_aborted()
                self._socket.do_handshake()
            self._check_not_aborted()
        except OSError:
            self._socket.close()
            raise
        self.sock = self._socket

    def _check_not_aborted(self) -> None:
        if self._aborted:
            raise ConnectionAbortedError("the client is closed")


def read_error(response: HTTPResponse) -> tuple[str | None, str]:
    """Returns the code of a node's error, and a description. A proxy's error has no code."""
    with suppress(ValueError):
        match json.loads(_body(response).read(MAX_ERROR_BYTES)):
            case {"error": {"code": str(code), "message": str(message)}}:
                return code, f"HTTP {response.status} {code}: {message}"
    return None, f"HTTP {response.status}"


def _body(response: HTTPResponse) -> io.BufferedIOBase:
    if response.getheader("Content-Encoding") == "gzip":
        return gzip.GzipFile(fileobj=response, mode="rb")
    return response
