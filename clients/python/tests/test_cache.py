import random
import tempfile
import time
import unittest
from pathlib import Path
from unittest.mock import patch

from answers import apply, body, new_replica

from snapsync._cache import Cache


class CacheTest(unittest.TestCase):
    @patch("snapsync._cache.MIN_PAUSE_SECONDS", 0)
    @patch("snapsync._cache.PAUSE_FACTOR", 0)
    @patch("snapsync._file.BLOCK_BYTES", 16)
    def test_changes_that_arrive_during_rewrites_all_reach_the_file(self):
        rng = random.Random(1)
        records = {}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            writer = new_replica(cache=Cache(folder, "plans"))
            for version in range(300):
                keys = rng.sample("abcdefghijklmnop", 2)
                changes = {key: rng.choice([None, {"n": version}]) for key in keys}
                records = {key: value for key, value in (records | changes).items() if value}
                full = version % 100 == 0
                apply(writer, body(version, len(records), records if full else changes, full))
                time.sleep(0)  # This lets the cache's thread run.
            writer.cache.close()

            reader = new_replica(cache=Cache(folder, "plans"))
            reader.load_cache()
            self.assertEqual(reader.copy.snapshot.version, 299)
            self.assertEqual(reader.copy.snapshot, records)
            self.assertEqual([path.name for path in folder.iterdir()], ["plans.ndjson"])
