import random
import unittest

from answers import apply, body, new_replica

from snapsync import Dataset


class IndexTest(unittest.TestCase):
    def test_every_version_equals_a_plain_model_also_after_later_changes(self):
        rng = random.Random(1)
        replica = new_replica(indexes={"by_n": lambda record: record["n"]})
        model = {}
        versions = []
        for version in range(1, 25):
            changes = {}
            for _ in range(rng.choice([3, 100, 2000])):
                # Most records have the value 0, so that its group outgrows one shard.
                record = {"n": rng.choice([0, 0, 0, None, rng.randrange(300)]), "in": version}
                changes[str(rng.randrange(3000))] = rng.choice([record, record, None])
            model = {key: record for key, record in {**model, **changes}.items() if record}
            full = version % 8 == 1
            apply(replica, body(version, len(model), model if full else changes, full))
            versions.append((Dataset(replica).index("by_n"), model))

        for index, model in versions:
            groups = {value: {} for value in range(300)}
            for key, record in model.items():
                groups.get(record["n"], {})[key] = record
            self.assertEqual({value: dict(index[value]) for value in groups}, groups)
            self.assertEqual(len(index[None]), 0)

    def test_a_value_that_cannot_be_hashed_rejects_the_version(self):
        replica = new_replica(indexes={"by_n": lambda record: record["n"]})
        with self.assertLogs("snapsync"):
            apply(replica, body(1, 1, {"a": {"n": []}}, full=True))
        self.assertIn("index 'by_n' failed for key 'a': TypeError", replica.error)

    def test_an_unknown_index_is_an_error(self):
        with self.assertRaisesRegex(ValueError, "not opened with the index 'by_n'"):
            Dataset(new_replica()).index("by_n")
