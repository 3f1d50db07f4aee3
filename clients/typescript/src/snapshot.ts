import type { ImmutableMap } from "./immutable-map.js";
import type { Snapshot } from "./types.js";

/** Shows an immutable map as a standard read-only map. */
export class MapSnapshot<T> implements Snapshot<T> {
  readonly #records: ImmutableMap<T>;
  readonly version: number;
  readonly deleted: boolean;
  readonly size: number;

  constructor(records: ImmutableMap<T>, version: number, deleted: boolean) {
    this.#records = records;
    this.version = version;
    this.deleted = deleted;
    this.size = records.size;
    Object.freeze(this);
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
