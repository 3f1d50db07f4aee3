import assert from "node:assert/strict";
import { test } from "node:test";
import { ImmutableMap } from "../build/src/immutable-map.js";
import { emptyIndexes, updateIndexes } from "../build/src/indexes.js";
import { MapSnapshot } from "../build/src/snapshot.js";
import { TimeSlice } from "../build/src/time-slice.js";
import { seededRandom } from "./random.mjs";

function update(indexes, model, keys) {
  const builder = new ImmutableMap().toBuilder();
  for (const [key, value] of model) {
    builder.set({ key, value });
  }
  const slice = new TimeSlice(new AbortController().signal);
  return updateIndexes(indexes, { records: builder.build(), keys: [...keys] }, slice);
}

test("every version of an index equals a plain model, also after later changes", async () => {
  const random = seededRandom(1);
  const values = [0, "0", 0n, "", false, "false", 1.5, Number.NaN, null, undefined];
  const index = { name: "by_value", by: (record) => record.value };
  const model = new Map();
  const versions = [];
  let indexes = emptyIndexes([index]);
  for (let version = 1; version < 20; version++) {
    const keys = new Set();
    for (let changes = [3, 100, 2000][random(3)]; changes > 0; changes--) {
      const key = `key ${random(3000)}`;
      keys.add(key);
      // Half of the records have the value 0.
      model.set(key, { value: values[random(2) * random(values.length)], version });
      if (random(3) === 0) {
        model.delete(key);
      }
    }
    indexes = await update(indexes, model, keys);
    versions.push([new MapSnapshot(new ImmutableMap(), indexes, version, false), [...model]]);
  }

  for (const [snapshot, entries] of versions) {
    for (const value of values) {
      const expected = entries.filter(([, record]) => Object.is(record.value, value ?? "none"));
      assert.deepEqual(new Map(snapshot.find(index, value)), new Map(expected));
    }
  }
});

test("an index that returns an object or a promise rejects the version", async () => {
  const model = new Map([["a", {}]]);
  for (const by of [(record) => record, () => Promise.reject(new Error("late"))]) {
    const indexes = emptyIndexes([{ name: "bad", by }]);
    await assert.rejects(update(indexes, model, ["a"]), /index "bad" failed for the key "a"/);
  }
});
