"""A client's options, and the checks on them."""

from __future__ import annotations

import re
import ssl
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

MAX_NAME_BYTES = 128
MAX_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Node:
    """The address of a node."""

    url: str
    host: str
    port: int
    path_prefix: str
    tls: ssl.SSLContext | None

    @staticmethod
    def parse(url: str, tls: ssl.SSLContext | None) -> Node:
        """Parses a URL. Without `tls`, an `https` node gets the system's certificates."""
        # Such a URL may hold a secret, so the message must not repeat it.
        if re.search("[@?#]", url):
            raise ValueError("a node's URL cannot have a user, a password, a query or a fragment")
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must look like http://host:8080")
            if " " in url or not url.isprintable():
                raise ValueError("it has a space or a control character")
            is_https = parts.scheme == "https"
            default_port = 443 if is_https else 80
            return Node(
                url=url.rstrip("/"),
                host=parts.hostname.encode("idna").decode(),
                port=default_port if parts.port is None else parts.port,
                path_prefix=quote(parts.path.rstrip("/"), safe="/%:"),
                tls=(tls or ssl.create_default_context()) if is_https else None,
            )
        except ValueError as error:
            raise ValueError(f"{url!r} is not a node's URL: {error}") from None


@dataclass(frozen=True)
class Options:
    nodes: tuple[Node, ...]
    name: str | None
    token: str | None = field(repr=False)
    cache_dir: Path | None
    wait: float

    def __post_init__(self) -> None:
        if not self.nodes:
            raise ValueError("a client needs the URL of at least one node")
        if self.name is not None:
            if not 0 < len(self.name.encode()) <= MAX_NAME_BYTES:
                raise ValueError(f"a client's name must have 1 to {MAX_NAME_BYTES} bytes")
            if any(unicodedata.category(character) == "Cc" for character in self.name):
                raise ValueError("a client's name cannot have control characters")
        if self.token is not None and not re.fullmatch("[ -~]+", self.token):
            raise ValueError("a token must be printable ASCII, with no line feed, and not empty")
        if not 0 < self.wait <= MAX_WAIT_SECONDS:
            raise ValueError(f"wait must be over 0 and at most {MAX_WAIT_SECONDS} seconds")


def load_ca(path: Path) -> ssl.SSLContext:
    """Returns a context that trusts only the certificates of a PEM file."""
    try:
        context = ssl.create_default_context(cafile=path)
    except ssl.SSLError as error:
        raise ValueError(f"the CA file {path} is not a PEM file of certificates") from error
    except OSError as error:
        raise ValueError(f"cannot read the CA file {path}: {error.strerror}") from error
    # OpenSSL also accepts a file that has only revocation lists.
    if not context.cert_store_stats()["x509"]:
        raise ValueError(f"the CA file {path} is not a PEM file of certificates")
    return context


def check_dataset_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}", name):
        raise ValueError(
            f"{name!r} is not a dataset name: use 1 to 128 ASCII letters, digits, '_', '-' "
            "and '.', and do not start with '.'"
        )
