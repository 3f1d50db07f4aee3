"""Keeps a local copy of snapsync datasets, so that a program reads them from its own memory.

    with Client(["http://a:8080", "http://b:8080"], name="api-1") as client:
        plans = client.dataset("plans")
        print(plans["team"], plans.version, plans.age)

The modules, from the outside in:

- `_client`, `_options` and `_dataset` are what a program calls.
- `_follower` is the thread that asks nodes for changes, through `_connection`.
- `_replica` decides which version is served. Each is a `_copy`, made from an `_answer`.
  `_hashes` tells it which records have not changed.
- `_snapshot` is what a program sees of a version. Its records and each `_index` use a `_map`.
  `_tables` splits it into tables, and each is a `_copy` of its own.
- `_cache` keeps the served version on disk, in a `_file`.
"""

from ._client import Client
from ._dataset import Dataset
from ._errors import LoadError
from ._index import Index
from ._snapshot import Change, Snapshot

__all__ = ["Change", "Client", "Dataset", "Index", "LoadError", "Snapshot"]
