/** Splits a dataset into tables. The keys of a table start with its name and a colon. */

import { ImmutableMap } from "./immutable-map.js";
import { emptyIndexes, type Indexes, updateIndexes } from "./indexes.js";
import type { TimeSlice } from "./time-slice.js";
import type { Table } from "./types.js";
import type { Update } from "./update.js";

/** One table at one version. Its keys are without the table's name. */
export interface TableData {
  readonly records: ImmutableMap<unknown>;
  readonly indexes: Indexes<unknown>;
}

export type Tables = ReadonlyMap<Table<unknown>, TableData>;

export function emptyTables(tables: readonly Table<unknown>[]): Tables {
  return new Map(
    tables.map((table) => [
      table,
      { records: new ImmutableMap(), indexes: emptyIndexes(table.indexes ?? []) },
    ]),
  );
}

/** Uses the decoder of the key's table. Other records stay text, so they cannot reject a version. */
export function tableDecoder(
  tables: readonly Table<unknown>[],
): (text: string, key: string) => unknown {
  const decoders = new Map(tables.map(({ name, decode = JSON.parse }) => [`${name}:`, decode]));
  return (text, key) => {
    const decode = decoders.get(key.slice(0, key.indexOf(":") + 1));
    return decode ? decode(text) : text;
  };
}

/** Returns the tables after an update of the records, or throws a `Rejection`. */
export async function updateTables(
  old: Tables,
  update: Update<unknown>,
  slice: TimeSlice,
): Promise<Tables> {
  const tables = new Map<Table<unknown>, TableData>();
  for (const [table, data] of old) {
    const own = await updateOfTable(`${table.name}:`, data.records, update, slice);
    const indexes = await updateIndexes(data.indexes, own, slice);
    tables.set(table, { records: own.records, indexes });
  }
  return tables;
}

async function updateOfTable(
  prefix: string,
  old: ImmutableMap<unknown>,
  update: Update<unknown>,
  slice: TimeSlice,
): Promise<Update<unknown>> {
  const builder = old.toBuilder();
  const keys: string[] = [];
  for (const wholeKey of update.keys) {
    if (slice.isOver) {
      await slice.next();
    }
    if (!wholeKey.startsWith(prefix)) {
      continue;
    }
    const key = wholeKey.slice(prefix.length);
    const entry = update.records.find(wholeKey);
    if (entry) {
      builder.set({ key, value: entry.value });
    } else {
      builder.delete(key);
    }
    keys.push(key);
  }
  return { records: builder.build(), keys };
}
