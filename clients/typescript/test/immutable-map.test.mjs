import assert from "node:assert/strict";
import { test } from "node:test";
import { hashKey } from "../build/src/hash.js";
import { ImmutableMap } from "../build/src/immutable-map.js";
import { MapSnapshot } from "../build/src/snapshot.js";
import { seededRandom } from "./random.mjs";

function mapOf(...keys) {
  const builder = new ImmutableMap().toBuilder();
  for (const key of keys) {
    builder.set({ key, value: `value of ${key}`, fingerprint: 0n });
  }
  return builder.build();
}

test("every version equals a plain map, also after later changes", () => {
  const random = seededRandom(1);
  const keys = ["", "__proto__", ...Array.from({ length: 8000 }, (_, index) => `key ${index}`)];
  const versions = [[new ImmutableMap(), new Map()]];
  for (let round = 0; round < 30; round++) {
    const [parent, parentModel] = versions.at(round % 5 === 4 ? random(versions.length) : -1);
    const builder = parent.toBuilder();
    const model = new Map(parentModel);
    for (let changes = random(2) ? random(5) : random(8000); changes > 0; changes--) {
      const key = keys[random(keys.length)];
      if (random(3) === 0) {
        builder.delete(key);
        model.delete(key);
      } else {
        const value = random(1000);
        builder.set({ key, value, fingerprint: 0n });
        model.set(key, value);
      }
    }
    versions.push([builder.build(), model]);
  }

  for (const [map, model] of versions) {
    assert.equal(map.size, model.size);
    assert.equal([...map].length, model.size);
    assert.ok([...map].every(({ key, value }) => model.get(key) === value));
    assert.ok(keys.every((key) => map.find(key)?.value === model.get(key)));
  }
});

test("keys with the same hash stay apart", () => {
  const keysByHash = new Map();
  let second = "0";
  while (!keysByHash.has(hashKey(second))) {
    keysByHash.set(hashKey(second), second);
    second = String(keysByHash.size);
  }
  const first = keysByHash.get(hashKey(second));

  const builder = mapOf(first, second).toBuilder();
  builder.delete(first);
  const map = builder.build();
  assert.equal(map.find(first), undefined);
  assert.equal(map.find(second).value, `value of ${second}`);
});

test("a snapshot behaves like a read-only map", () => {
  const snapshot = new MapSnapshot(mapOf("a"), new Map(), 1, false);
  assert.deepEqual(new Map(snapshot), new Map([["a", "value of a"]]));
  assert.deepEqual([...snapshot.keys(), ...snapshot.values()], ["a", "value of a"]);
  assert.deepEqual([snapshot.has("a"), snapshot.has("b")], [true, false]);
  assert.equal(snapshot.get(undefined), undefined);

  const visits = [];
  snapshot.forEach((...visit) => {
    visits.push(visit);
  });
  assert.deepEqual(visits, [["value of a", "a", snapshot]]);
});
