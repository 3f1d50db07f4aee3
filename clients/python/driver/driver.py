"""Lets the conformance suite and the benchmark drive the client, with one JSON line a command."""

import json
import os
import random
import re
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snapsync import Change, Client, Dataset, LoadError, Snapshot

Message = dict[str, Any]

OK = {"ok": True}


@dataclass(frozen=True, slots=True)
class Product:
    """Some fields of the benchmark's records."""

    title: str
    price: int
    stock: int


def decode_product(text: str) -> Product:
    fields = json.loads(text)
    return Product(fields.get("title", ""), fields.get("price", 0), fields.get("stock", 0))


def validate(snapshot: Snapshot[str]) -> None:
    if "forbidden" in snapshot:
        raise ValueError("has a forbidden key")
    if snapshot.index("by_group")["closed"]:
        raise ValueError("has a closed group")


def validate_cities(snapshot: Snapshot[str]) -> None:
    validate(snapshot.table("cities"))


def group_of(text: str) -> str | None:
    if "unindexable" in text:
        raise ValueError("cannot index this")
    match = re.search("group ([a-z]+)", text)
    return match[1] if match else None


def failing_listener(change: Change[str]) -> None:
    raise RuntimeError("this listener always fails")


def describe(snapshot: Snapshot[Any]) -> Message:
    records = {key: snapshot.get(key) for key in snapshot}
    return {
        "version": snapshot.version,
        "deleted": snapshot.deleted,
        "size": len(snapshot),
        "records": records,
    }


def mean_read_nanoseconds(records: Mapping[str, Product], keys: list[str]) -> float:
    found = 0
    started_at = time.perf_counter_ns()
    for key in keys:
        if records.get(key) is not None:
            found += 1
    return (time.perf_counter_ns() - started_at) / found


def send(message: Message) -> None:
    # One write keeps the line whole when a listener sends at the same time.
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
    sys.stdout.buffer.flush()


class Driver:
    """Each public method is a command, and its arguments are the command's fields."""

    def __init__(self) -> None:
        self._client: Client | None = None
        self._dataset: Dataset[Any]
        self._held: Snapshot[Any]
        self._decoded = 0
        self._changes: list[Message] = []

    def open(
        self,
        nodes: list[str],
        dataset: str,
        name: str | None = None,
        token: str | None = None,
        ca: str | None = None,
        cache_dir: str | None = None,
        wait_seconds: float = 25,
        timeout_seconds: float = 30,
        tables: bool = False,
    ) -> Message:
        self._client = Client(
            nodes, name=name, token=token, ca=ca, cache_dir=cache_dir, wait=wait_seconds
        )
        if tables:
            self._dataset = self._client.dataset(
                dataset,
                validate=validate_cities,
                timeout=timeout_seconds,
                indexes={"cities:by_group": group_of},
                tables={
                    "cities": self._decode,
                    "provinces": lambda text: self._decode(text).upper(),
                },
            )
        else:
            self._dataset = self._client.dataset(
                dataset, self._decode, validate, timeout_seconds, indexes={"by_group": group_of}
            )
        self._dataset.on_change(failing_listener)
        self._dataset.on_change(self._record)
        return OK

    def state(self) -> Message:
        snapshot = self._dataset.snapshot()
        return {
            **describe(snapshot),
            "age_seconds": self._dataset.age,
            "error": self._dataset.error,
            "decoded": self._decoded,
            "changes": self._changes.copy(),
        }

    def get(self, key: str) -> Message:
        return {"value": self._dataset.get(key)}

    def find(self, group: str, held: bool) -> Message:
        source = self._held if held else self._dataset
        return {"records": dict(source.index("by_group")[group])}

    def table(self, table: str, held: bool, group: str | None = None) -> Message:
        view = (self._held if held else self._dataset).table(table)
        return {"records": dict(view.index("by_group")[group])} if group else describe(view)

    def hold(self) -> Message:
        self._held = self._dataset.snapshot()
        return OK

    def held(self) -> Message:
        return describe(self._held)

    def close(self) -> Message:
        if self._client:
            self._client.close()
        deadline = time.monotonic() + 2
        others = [thread for thread in threading.enumerate() if thread != threading.main_thread()]
        for thread in others:
            thread.join(deadline - time.monotonic())
        return {"leftovers": [thread.name for thread in others if thread.is_alive()]}

    def fork(self) -> Message:
        """The child answers this command and all later ones. The parent goes on following."""
        if child := os.fork():
            _, status = os.waitpid(child, 0)
            sys.exit(os.waitstatus_to_exitcode(status))
        return OK

    def follow(self, nodes: list[str], dataset: str) -> Message:
        self._client = Client(nodes)
        self._dataset = self._client.dataset(dataset, decode_product, timeout=300)
        self._dataset.on_change(lambda change: send({"changed": change.new.version}))
        return OK

    def time_reads(self, reads: int) -> Message:
        plain = dict(self._dataset.items())
        chosen = random.Random(1).choices(sorted(plain), k=reads)
        keys = [key.encode().decode() for key in chosen]
        times = {}
        for label, records in (("client_ns", self._dataset), ("map_ns", plain)):
            mean_read_nanoseconds(records, keys)  # This is the warm-up.
            times[label] = mean_read_nanoseconds(records, keys)
        return times

    def _decode(self, text: str) -> str:
        self._decoded += 1
        if "undecodable" in text:
            raise ValueError("cannot decode this")
        return text

    def _record(self, change: Change[str]) -> None:
        versions = {"old": change.old.version, "new": change.new.version}
        self._changes.append({**versions, "keys": sorted(change.keys)})


def main() -> None:
    driver = Driver()
    for line in sys.stdin.buffer:
        fields = json.loads(line)
        command = getattr(driver, fields.pop("op"))
        try:
            send(command(**fields))
        except (LoadError, ValueError) as error:
            send({"error": str(error)})


if __name__ == "__main__":
    main()
