"""Recognises records that we have already, so that they are not decoded again."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ._map import SHARD_MASK


class TextHashes:
    """The hash of each served record's text, by key.

    Only the dataset's own thread uses it, so it changes in place. It is in shards because one
    large dict would stop all threads whenever it grew.
    """

    def __init__(self) -> None:
        self._shards: defaultdict[int, dict[str, int]] = defaultdict(dict)

    def get(self, key: str) -> int | None:
        return self._shards[hash(key) & SHARD_MASK].get(key)

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._shards[hash(key) & SHARD_MASK].pop(key, None)

    def remember(self, hashes: Mapping[str, int]) -> None:
        for key, text_hash in hashes.items():
            self._shards[hash(key) & SHARD_MASK][key] = text_hash
