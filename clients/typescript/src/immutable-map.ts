/**
 * An immutable map from strings, whose versions share all that they have in common.
 *
 * It is a hash trie. A slot holds either a short chain of entries, or a branch of 32 slots that the
 * next 5 bits of the hash choose from. A change copies only the branches on its path, which are
 * four for 1,000,000 keys, and the map grows one branch at a time, so there is never a rehash.
 * Branches are plain arrays, not compressed with bitmaps, and the upper ones stay in the CPU's
 * cache. So a read has about as many cache misses as one from a `Map`.
 */

import { hashKey, KEY_HASH_BITS } from "./hash.js";

const BRANCH_BITS = 5;
const BRANCH_WIDTH = 1 << BRANCH_BITS;
const MAX_CHAIN_LENGTH = 4;

export interface Entry<V> {
  readonly key: string;
  readonly value: V;
  /** Identifies what the value was made from. It is here to spare a read one more object. */
  readonly fingerprint: bigint;
}

interface Link<V> extends Entry<V> {
  readonly hash: number;
  readonly next: Chain<V>;
}

type Chain<V> = Link<V> | undefined;
type Branch<V> = Slot<V>[];
type Slot<V> = Branch<V> | Chain<V>;

export class ImmutableMap<V> {
  readonly #root: Branch<V>;
  readonly size: number;

  constructor(root: Branch<V> = emptyBranch(), size = 0) {
    this.#root = root;
    this.size = size;
  }

  find(key: string): Entry<V> | undefined {
    const hash = hashKey(key);
    let slot: Slot<V> = this.#root;
    for (let shift = 0; Array.isArray(slot); shift += BRANCH_BITS) {
      slot = slot[slotIndex(hash, shift)];
    }
    return findInChain(slot, hash, key);
  }

  *[Symbol.iterator](): Generator<Entry<V>> {
    const slots = [...this.#root];
    while (slots.length > 0) {
      const slot = slots.pop();
      if (Array.isArray(slot)) {
        slots.push(...slot);
      } else if (slot) {
        slots.push(slot.next);
        yield slot;
      }
    }
  }

  toBuilder(): MapBuilder<V> {
    return new MapBuilder(this.#root, this.size);
  }
}

/** Makes a changed copy of a map. It copies each branch once, and then changes it in place. */
export class MapBuilder<V> {
  #sharedRoot: Branch<V>;
  #root: Branch<V>;
  #size: number;

  constructor(root: Branch<V>, size: number) {
    this.#sharedRoot = root;
    this.#root = root.slice();
    this.#size = size;
  }

  set(entry: Entry<V>): void {
    this.#replace(entry.key, entry);
  }

  delete(key: string): void {
    this.#replace(key, undefined);
  }

  build(): ImmutableMap<V> {
    this.#sharedRoot = this.#root;
    this.#root = this.#root.slice();
    return new ImmutableMap(this.#sharedRoot, this.#size);
  }

  #replace(key: string, entry: Entry<V> | undefined): void {
    const hash = hashKey(key);
    let branch = this.#root;
    // The branch at the same place in the original map. That one must not change.
    let shared: Branch<V> | undefined = this.#sharedRoot;
    for (let shift = 0; ; shift += BRANCH_BITS) {
      const index = slotIndex(hash, shift);
      const slot = branch[index];
      if (!Array.isArray(slot)) {
        branch[index] = splitIfLong(
          this.#replaceInChain(slot, hash, key, entry),
          shift + BRANCH_BITS,
        );
        return;
      }
      const sharedSlot: Slot<V> = shared?.[index];
      const child = slot === sharedSlot ? slot.slice() : slot;
      branch[index] = child;
      branch = child;
      shared = Array.isArray(sharedSlot) ? sharedSlot : undefined;
    }
  }

  #replaceInChain(
    chain: Chain<V>,
    hash: number,
    key: string,
    entry: Entry<V> | undefined,
  ): Chain<V> {
    const old = findInChain(chain, hash, key);
    const others = old ? without(chain, old) : chain;
    this.#size += (entry ? 1 : 0) - (old ? 1 : 0);
    return entry ? prepend(entry, hash, others) : others;
  }
}

function emptyBranch<V>(): Branch<V> {
  return new Array(BRANCH_WIDTH).fill(undefined);
}

function slotIndex(hash: number, shift: number): number {
  return (hash >>> shift) & (BRANCH_WIDTH - 1);
}

function findInChain<V>(chain: Chain<V>, hash: number, key: string): Chain<V> {
  let link = chain;
  while (link !== undefined && (link.hash !== hash || link.key !== key)) {
    link = link.next;
  }
  return link;
}

function prepend<V>({ key, value, fingerprint }: Entry<V>, hash: number, next: Chain<V>): Link<V> {
  return { hash, key, value, next, fingerprint };
}

function without<V>(chain: Chain<V>, unwanted: Link<V>): Chain<V> {
  if (!chain || chain === unwanted) {
    return chain?.next;
  }
  return prepend(chain, chain.hash, without(chain.next, unwanted));
}

function lengthOf<V>(chain: Chain<V>): number {
  return chain ? 1 + lengthOf(chain.next) : 0;
}

/** Turns a long chain into a branch, unless all bits of the hash are already used. */
function splitIfLong<V>(chain: Chain<V>, shift: number): Slot<V> {
  if (shift >= KEY_HASH_BITS || lengthOf(chain) <= MAX_CHAIN_LENGTH) {
    return chain;
  }
  const branch = emptyBranch<V>() as Chain<V>[];
  for (let link = chain; link; link = link.next) {
    const index = slotIndex(link.hash, shift);
    branch[index] = prepend(link, link.hash, branch[index]);
  }
  return branch;
}
