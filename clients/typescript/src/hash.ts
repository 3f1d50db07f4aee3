/** Quick hashes that are not cryptographic. They never leave the process. */

import { randomInt } from "node:crypto";

/** The seed is random, so that no fixed set of keys always collides. */
const SEED = randomInt(2 ** 30);
const FIRST_MULTIPLIER = 0x9e3779b1 | 0;
const SECOND_MULTIPLIER = 0x85ebca6b | 0;

/** V8 stores integers of this size without an allocation. */
const KEY_HASH_BITS = 30;

export function hashKey(key: string): number {
  let hash = SEED;
  for (let index = 0; index < key.length; index++) {
    hash = mix(hash ^ key.charCodeAt(index), FIRST_MULTIPLIER);
  }
  return mix(hash, SECOND_MULTIPLIER) >>> (32 - KEY_HASH_BITS);
}

/** Returns 64 bits that stand for a record's text, to tell later whether it has changed. */
export function fingerprintOf(text: Uint8Array): bigint {
  let high = SEED;
  let low = text.length;
  for (let index = 0; index < text.length; index++) {
    high = mix(high ^ (text[index] ?? 0), FIRST_MULTIPLIER);
    low = mix(low ^ high, SECOND_MULTIPLIER);
  }
  return (BigInt(high) << 32n) | BigInt(low >>> 0);
}

/** Spreads each bit of the input over the result. Different inputs give different results. */
function mix(value: number, multiplier: number): number {
  const product = Math.imul(value, multiplier);
  return product ^ (product >>> 15);
}
