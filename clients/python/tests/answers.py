"""Builds answers, and replicas to apply them to."""

import io
import json
import time

from snapsync._answer import Answer
from snapsync._replica import Replica


def body(version, size, changes, full=False):
    header = {"version": version, "records": size, "full": full, "cursor": f"c{version}"}
    lines = [
        {**header, "age_seconds": 0},
        *({"key": key, "value": value} for key, value in changes.items()),
        {"end": len(changes)},
    ]
    texts = (json.dumps(line, separators=(",", ":"), ensure_ascii=False) for line in lines)
    return "".join(f"{text}\n" for text in texts).encode()


def apply(replica, data):
    replica.apply(Answer.read(io.BytesIO(data), time.monotonic()))


def new_replica(decode=json.loads, validate=None, cache=None, indexes=None, tables=None):
    return Replica("plans", decode, validate, indexes or {}, tables or {}, cache)
