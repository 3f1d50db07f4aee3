import type { ImmutableMap } from "./immutable-map.js";
import { findGroup, type Indexes } from "./indexes.js";
import type { Tables } from "./tables.js";
import type { Index, IndexValue, Snapshot, Table } from "./types.js";

/** Shows an immutable map as a standard read-only map. */
class MapView<T> implements ReadonlyMap<string, T> {
  readonly #records: ImmutableMap<T>;

  constructor(records: ImmutableMap<T>) {
    this.#records = records;
  }

  get size(): number {
    return this.#records.size;
  }

  get(key: string): T | undefined {
    // Like a `Map`, this finds nothing when plain JavaScript passes `undefined` or a number.
    return typeof key === "string" ? this.#records.get(key) : undefined;
  }

  has(key: string): boolean {
    return typeof key === "string" && this.#records.find(key) !== undefined;
  }

  *keys(): MapIterator<string> {
    for (const { key } of this.#records) {
      yield key;
    }
  }

  *values(): MapIterator<T> {
    for (const { value } of this.#records) {
      yield value;
    }
  }

  *entries(): MapIterator<[string, T]> {
    for (const { key, value } of this.#records) {
      yield [key, value];
    }
  }

  [Symbol.iterator](): MapIterator<[string, T]> {
    return this.entries();
  }

  forEach(visit: (value: T, key: string, map: this) => void, thisArgument?: unknown): void {
    for (const { key, value } of this.#records) {
      visit.call(thisArgument, value, key, this);
    }
  }
}

export class MapSnapshot<T> extends MapView<T> implements Snapshot<T> {
  readonly #indexes: Indexes<T>;
  readonly #tables = new Map<object, unknown>();
  readonly version: number;
  readonly deleted: boolean;

  constructor(
    records: ImmutableMap<T>,
    indexes: Indexes<T>,
    version: number,
    deleted: boolean,
    tables?: Tables,
  ) {
    super(records);
    this.#indexes = indexes;
    for (const [table, data] of tables ?? []) {
      this.#tables.set(table, new MapSnapshot(data.records, data.indexes, version, deleted));
    }
    this.version = version;
    this.deleted = deleted;
    Object.freeze(this);
  }

  find<V extends IndexValue>(index: Index<T, V>, value: V): ReadonlyMap<string, T> {
    return new MapView(findGroup(this.#indexes, index, value));
  }

  table<R>(table: Table<R>): Snapshot<R> {
    const view = this.#tables.get(table);
    if (!view) {
      // Plain JavaScript may pass a name instead of the table.
      const name = JSON.stringify(table.name ?? table);
      throw new TypeError(
        `the dataset was not opened with the table ${name}: pass an object of \`tables\``,
      );
    }
    return view as Snapshot<R>;
  }
}
