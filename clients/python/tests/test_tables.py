import json
import unittest

from answers import apply, body, new_replica

from snapsync import Client, Dataset

RECORDS = {"cities:1": {"n": 1}, "cities:a:b": {"n": 2}, "towns:1": {}, "cities": {}}


class TablesTest(unittest.TestCase):
    def test_a_table_has_its_own_type_and_an_undeclared_one_is_an_error(self):
        replica = new_replica(str, tables={"cities": lambda text: json.loads(text)["n"]})
        apply(replica, body(1, 4, RECORDS, full=True))
        geo = Dataset(replica)
        self.assertEqual(dict(geo.table("cities")), {"1": 1, "a:b": 2})
        with self.assertRaisesRegex(ValueError, "not opened with the table 'towns'"):
            geo.table("towns")

    def test_a_dataset_that_declares_no_table_has_them_all(self):
        replica = new_replica()
        apply(replica, body(1, 4, RECORDS, full=True))
        geo = Dataset(replica)
        self.assertEqual(dict(geo.table("cities")), {"1": {"n": 1}, "a:b": {"n": 2}})
        apply(replica, body(2, 3, {"cities:1": None}))
        self.assertEqual(list(geo.table("cities")), ["a:b"])
        self.assertEqual(len(geo.table("absent")), 0)

    def test_options_that_do_not_fit_tables_are_refused(self):
        with Client(["http://127.0.0.1:1"]) as client:
            for options, message in [
                ({"tables": {"a:b": None}}, "not a table's name"),
                ({"tables": {"a": None}, "decode": str}, "either decode or tables"),
                ({"tables": {"a": None}, "indexes": {"b:n": len}}, "must be named TABLE:NAME"),
            ]:
                with self.assertRaisesRegex(ValueError, message):
                    client.dataset("geo", **options)
