/**
 * An immutable map from strings, whose versions share all that they have in common.
 *
 * The key's hash chooses one of 4,096 segments, and each is a hash table with linear probing. A
 * change copies the list of segments, and one table of 16 KB for a million keys. Each table
 * grows alone, so no change rehashes a large map. A small map has fewer segments.
 *
 * The time of a read is that of its cache misses. The list of segments stays in the CPU's cache,
 * and a table has its entries' fields in place. The levels of a trie, or an object for each entry,
 * would make changes cheaper, but each would add a miss.
 */

import { hashKey } from "./hash.js";

/** This many low bits of a hash choose the segment, and the others choose the slot. */
const SEGMENT_BITS = 12;
const MAX_SEGMENTS = 1 << SEGMENT_BITS;
/** A small map gets this many times as many segments once they pass the limit on average. */
const SEGMENT_GROWTH = 64;
const SEGMENT_SIZE_LIMIT = 64;
const MIN_SLOTS = 2;
const MAX_LOAD = 0.75;

// A slot is a row of these fields in a table. All are `undefined` if it is empty.
const HASH = 0;
const KEY = 1;
const VALUE = 2;
const FINGERPRINT = 3;
const SLOT_LENGTH = 4;

/** The slots of a segment, whose number is a power of two. At least one is empty. */
type Table = unknown[];

export interface Entry<V> {
  readonly key: string;
  readonly value: V;
  /** Identifies what the value was made from. It is here to spare a read one more object. */
  readonly fingerprint?: bigint | undefined;
}

export class ImmutableMap<V> {
  readonly #tables: readonly Table[];
  readonly #tableSizes: readonly number[];
  readonly size: number;

  constructor(tables = [emptyTable(MIN_SLOTS)], tableSizes = [0], size = 0) {
    this.#tables = tables;
    this.#tableSizes = tableSizes;
    this.size = size;
  }

  get(key: string): V | undefined {
    const hash = hashKey(key);
    const table = this.#tables[segmentOf(hash, this.#tables)] as Table;
    return table[probe(table, hash, key) + VALUE] as V | undefined;
  }

  find(key: string): Entry<V> | undefined {
    const hash = hashKey(key);
    const table = this.#tables[segmentOf(hash, this.#tables)] as Table;
    const slot = probe(table, hash, key);
    return isUsed(table, slot) ? entryAt(table, slot) : undefined;
  }

  [Symbol.iterator](): Generator<Entry<V>> {
    return entriesOf(this.#tables);
  }

  toBuilder(): MapBuilder<V> {
    return new MapBuilder(this.#tables, this.#tableSizes, this.size);
  }
}

/** Makes a changed copy of a map. It must not be used after `build`. */
export class MapBuilder<V> {
  /** The tables of the original map. Each is copied before its first change. */
  readonly #shared: readonly Table[];
  #tables: Table[];
  #tableSizes: number[];
  #size: number;

  constructor(tables: readonly Table[], tableSizes: readonly number[], size: number) {
    this.#shared = tables;
    this.#tables = tables.slice();
    this.#tableSizes = tableSizes.slice();
    this.#size = size;
  }

  set({ key, value, fingerprint }: Entry<V>): void {
    const hash = hashKey(key);
    const segment = segmentOf(hash, this.#tables);
    const table = this.#writableTable(segment);
    const slot = probe(table, hash, key);
    const isNew = !isUsed(table, slot);
    table[slot + HASH] = hash;
    table[slot + KEY] = key;
    table[slot + VALUE] = value;
    table[slot + FINGERPRINT] = fingerprint;
    if (isNew) {
      this.#adjustSize(segment, 1);
    }
  }

  delete(key: string): void {
    const hash = hashKey(key);
    const segment = segmentOf(hash, this.#tables);
    const table = this.#writableTable(segment);
    const slot = probe(table, hash, key);
    if (isUsed(table, slot)) {
      remove(table, slot);
      this.#adjustSize(segment, -1);
    }
  }

  build(): ImmutableMap<V> {
    return new ImmutableMap(this.#tables, this.#tableSizes, this.#size);
  }

  #writableTable(segment: number): Table {
    const table = this.#tables[segment] as Table;
    const writable = table === this.#shared[segment] ? table.slice() : table;
    this.#tables[segment] = writable;
    return writable;
  }

  /** Counts a key, and makes room for more if its segment or the whole map is full. */
  #adjustSize(segment: number, difference: number): void {
    const tableSize = (this.#tableSizes[segment] as number) + difference;
    this.#tableSizes[segment] = tableSize;
    this.#size += difference;

    const table = this.#tables[segment] as Table;
    const segments = this.#tables.length;
    if (segments < MAX_SEGMENTS && this.#size > segments * SEGMENT_SIZE_LIMIT) {
      this.#redistribute(segments * SEGMENT_GROWTH);
    } else if (tableSize * SLOT_LENGTH > table.length * MAX_LOAD) {
      this.#tables[segment] = doubled(table);
    }
  }

  #redistribute(segments: number): void {
    const entries = entriesOf<V>(this.#tables);
    this.#tables = Array.from({ length: segments }, () => emptyTable(MIN_SLOTS));
    this.#tableSizes = new Array(segments).fill(0);
    this.#size = 0;
    for (const entry of entries) {
      this.set(entry);
    }
  }
}

function emptyTable(slots: number): Table {
  return new Array(slots * SLOT_LENGTH).fill(undefined);
}

function segmentOf(hash: number, tables: readonly Table[]): number {
  return hash & (tables.length - 1);
}

function isUsed(table: Table, slot: number): boolean {
  return table[slot + HASH] !== undefined;
}

function nextSlot(table: Table, slot: number): number {
  return (slot + SLOT_LENGTH) & (table.length - 1);
}

function entryAt<V>(table: Table, slot: number): Entry<V> {
  return {
    key: table[slot + KEY] as string,
    value: table[slot + VALUE] as V,
    fingerprint: table[slot + FINGERPRINT] as bigint | undefined,
  };
}

function* entriesOf<V>(tables: readonly Table[]): Generator<Entry<V>> {
  for (const table of tables) {
    for (let slot = 0; slot < table.length; slot += SLOT_LENGTH) {
      if (isUsed(table, slot)) {
        yield entryAt(table, slot);
      }
    }
  }
}

/** Returns the offset of the slot that has the key, or else of the empty one where it belongs. */
function probe(table: Table, hash: number, key: string): number {
  let slot = ((hash >>> SEGMENT_BITS) * SLOT_LENGTH) & (table.length - 1);
  while (isUsed(table, slot) && (table[slot + HASH] !== hash || table[slot + KEY] !== key)) {
    slot = nextSlot(table, slot);
  }
  return slot;
}

/** Copies a used slot to where its key belongs in `target`, and returns that place. */
function place(source: Table, slot: number, target: Table): number {
  const found = probe(target, source[slot + HASH] as number, source[slot + KEY] as string);
  for (let field = 0; field < SLOT_LENGTH; field++) {
    target[found + field] = source[slot + field];
  }
  return found;
}

function remove(table: Table, slot: number): void {
  table.fill(undefined, slot, slot + SLOT_LENGTH);
  // A probe stops at an empty slot, so the keys that follow the new gap must be placed again.
  for (let next = nextSlot(table, slot); isUsed(table, next); next = nextSlot(table, next)) {
    if (place(table, next, table) !== next) {
      table.fill(undefined, next, next + SLOT_LENGTH);
    }
  }
}

function doubled(table: Table): Table {
  const larger = emptyTable((2 * table.length) / SLOT_LENGTH);
  for (let slot = 0; slot < table.length; slot += SLOT_LENGTH) {
    if (isUsed(table, slot)) {
      place(table, slot, larger);
    }
  }
  return larger;
}
