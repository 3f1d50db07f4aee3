import json
import sys
import unittest

from answers import apply, body, new_replica

from snapsync import Dataset
from snapsync._errors import AnswerError


class ReplicaTest(unittest.TestCase):
    def test_keys_may_be_any_text(self):
        keys = ["", '","value":', '",', "\\", "a\nb", "\u2028", "😀", '{"end":1}']
        records = {key: {"key": key, "value": None} for key in keys}
        replica = new_replica()
        apply(replica, body(1, len(keys), records, full=True))
        self.assertEqual(Dataset(replica), records)

    def test_an_answer_cut_at_any_byte_is_neither_served_nor_rejected(self):
        whole = body(1, 2, {"a": {"n": {}}, "é": {"n": 2}}, full=True)
        for decode in (json.loads, sys.exit):
            for length in range(len(whole)):
                replica = new_replica(decode)
                with self.assertRaises(AnswerError):
                    apply(replica, whole[:length])
                self.assertFalse(replica.loaded)
                self.assertIsNone(replica.rejection)

    def test_a_validator_rejects_by_returning_false(self):
        replica = new_replica(validate=lambda snapshot: len(snapshot) > 0)
        apply(replica, body(1, 1, {"a": {}}, full=True))
        with self.assertLogs("snapsync"):
            apply(replica, body(2, 0, {"a": None}))
        self.assertEqual(Dataset(replica).version, 1)
        self.assertEqual(Dataset(replica).error, "version 2 was rejected: validate returned False")

    def test_a_removed_listener_is_not_called(self):
        replica = new_replica()
        apply(replica, body(1, 0, {}, full=True))
        changes = []
        remove = Dataset(replica).on_change(changes.append)
        apply(replica, body(2, 1, {"a": {}, "absent": None}))
        remove()
        apply(replica, body(3, 0, {"a": None}))
        self.assertEqual([change.keys for change in changes], [{"a"}])

    def test_a_loop_over_a_dataset_sees_one_version(self):
        replica = new_replica()
        apply(replica, body(1, 2, {"a": {}, "b": {}}, full=True))
        items = iter(Dataset(replica).items())
        first = next(items)
        apply(replica, body(2, 0, {"a": None, "b": None}))
        self.assertEqual(dict([first, *items]), {"a": {}, "b": {}})
