/** The caller's own indexes, which group the records by the value of a function. */

import { messageOf, Rejection } from "./errors.js";
import { ImmutableMap, type MapBuilder } from "./immutable-map.js";
import type { TimeSlice } from "./time-slice.js";
import type { Index } from "./types.js";
import { refusePromise, type Update } from "./update.js";

/** One index at one version. Values are in the form that `encodeValue` gives them. */
export interface IndexData<T> {
  readonly groups: ImmutableMap<ImmutableMap<T>>;
  /** Each key's value. The function might answer differently if it were asked again. */
  readonly values: ImmutableMap<string>;
}

export type Indexes<T> = ReadonlyMap<Index<T>, IndexData<T>>;

const VALUE_TYPES = ["string", "number", "bigint", "boolean"];

export function emptyIndexes<T>(indexes: readonly Index<T>[]): Indexes<T> {
  const empty: IndexData<T> = { groups: new ImmutableMap(), values: new ImmutableMap() };
  return new Map(indexes.map((index) => [index, empty]));
}

/** Returns the records that have a value in an index. */
export function findGroup<T>(
  indexes: Indexes<T>,
  index: Index<T>,
  value: unknown,
): ImmutableMap<T> {
  const data = indexes.get(index);
  if (!data) {
    throw new TypeError(`the dataset was not opened with the index ${JSON.stringify(index.name)}`);
  }
  const encoded = encodeValue(value);
  return (encoded && data.groups.get(encoded)) || new ImmutableMap();
}

/** Returns the indexes after an update of the records, or throws a `Rejection`. */
export async function updateIndexes<T>(
  old: Indexes<T>,
  update: Update<T>,
  slice: TimeSlice,
): Promise<Indexes<T>> {
  const indexes = new Map<Index<T>, IndexData<T>>();
  for (const [index, data] of old) {
    indexes.set(index, await updateIndex(index, data, update, slice));
  }
  return indexes;
}

async function updateIndex<T>(
  index: Index<T>,
  old: IndexData<T>,
  { records, keys }: Update<T>,
  slice: TimeSlice,
): Promise<IndexData<T>> {
  const values = old.values.toBuilder();
  const changedGroups = new Map<string, MapBuilder<T>>();
  function groupOf(value: string): MapBuilder<T> {
    const builder =
      changedGroups.get(value) ?? (old.groups.get(value) ?? new ImmutableMap<T>()).toBuilder();
    changedGroups.set(value, builder);
    return builder;
  }

  for (const key of keys) {
    if (slice.isOver) {
      await slice.next();
    }
    const oldValue = old.values.get(key);
    if (oldValue !== undefined) {
      groupOf(oldValue).delete(key);
      values.delete(key);
    }
    const entry = records.find(key);
    const value = entry && callIndex(index, key, entry.value);
    if (entry && value !== undefined) {
      groupOf(value).set(entry);
      values.set({ key, value });
    }
  }

  const groups = old.groups.toBuilder();
  for (const [value, builder] of changedGroups) {
    if (slice.isOver) {
      await slice.next();
    }
    const group = builder.build();
    if (group.size > 0) {
      groups.set({ key: value, value: group });
    } else {
      groups.delete(value);
    }
  }
  return { groups: groups.build(), values: values.build() };
}

function callIndex<T>(index: Index<T>, key: string, record: T): string | undefined {
  try {
    return encodeValue(refusePromise(index.by(record), "by"));
  } catch (error) {
    const name = JSON.stringify(index.name);
    throw new Rejection(
      `index ${name} failed for the key ${JSON.stringify(key)}: ${messageOf(error)}`,
    );
  }
}

/** Returns the same text for two values exactly if a `Map` takes them for the same key. */
function encodeValue(value: unknown): string | undefined {
  if (value === undefined || value === null) {
    return undefined;
  }
  if (!VALUE_TYPES.includes(typeof value)) {
    throw new TypeError("an index's value must be a string, number, bigint or boolean");
  }
  return `${typeof value} ${value}`;
}
