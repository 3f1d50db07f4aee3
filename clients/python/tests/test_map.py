import random
import unittest

from snapsync._map import ImmutableMap


class ImmutableMapTest(unittest.TestCase):
    def test_every_version_equals_a_dict_with_the_same_changes(self):
        rng = random.Random(1)
        keys = [f"key-{number}" for number in range(10_000)]
        versions = [(ImmutableMap(), {})]
        for step in range(30):
            old, expected = versions[-1]
            chosen = rng.sample(keys, rng.choice([0, 1, 10, 5_000]))
            split = rng.randint(0, len(chosen))
            puts = dict.fromkeys(chosen[:split], step)
            deletes = set(chosen[split:])
            kept = {key: value for key, value in expected.items() if key not in deletes}
            versions.append((old.updated(puts, deletes), kept | puts))

        for actual, expected in versions:
            self.assertEqual(len(actual), len(expected))
            self.assertEqual(dict(actual), expected)
            self.assertEqual({key for key in keys if key in actual}, set(expected))

    def test_one_change_copies_one_shard(self):
        old = ImmutableMap().updated({str(number): number for number in range(10_000)})
        new = old.updated({"7": 0})
        self.assertEqual(sum(a is not b for a, b in zip(old.shards, new.shards, strict=True)), 1)
