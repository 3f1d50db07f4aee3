/** Builds the next version's records beside the served ones. */

import type { Answer } from "./answer.js";
import { messageOf, Rejection } from "./errors.js";
import { fingerprintOf } from "./hash.js";
import { ImmutableMap } from "./immutable-map.js";
import { TimeSlice } from "./time-slice.js";

export interface Update<T> {
  readonly records: ImmutableMap<T>;
  /** The keys whose records differ from the old ones. */
  readonly keys: string[];
}

/** Says that an answer does not lead to as many records as its first line announces. */
export class SizeMismatch extends Error {}

/** Applies an answer to the old records. Only the records whose text has changed are decoded. */
export async function buildUpdate<T>(
  old: ImmutableMap<T>,
  { header, batches }: Answer,
  decode: (text: string, key: string) => T,
  signal: AbortSignal,
): Promise<Update<T>> {
  const builder = (header.full ? new ImmutableMap<T>() : old).toBuilder();
  const keys: string[] = [];
  const slice = new TimeSlice(signal);
  let rejection: Rejection | undefined;

  for await (const batch of batches) {
    // Only a whole answer can be rejected, so the rest is still read after `decode` has failed.
    for (const { key, text } of rejection ? [] : batch) {
      if (slice.isOver) {
        await slice.next();
      }
      const oldEntry = old.find(key);
      if (!text) {
        builder.delete(key);
        if (oldEntry && !header.full) {
          keys.push(key);
        }
        continue;
      }
      const fingerprint = fingerprintOf(text);
      if (oldEntry?.fingerprint === fingerprint) {
        builder.set(oldEntry);
        continue;
      }
      try {
        const value = refusePromise(decode(text.toString(), key), "decode");
        builder.set({ key, value, fingerprint });
        keys.push(key);
      } catch (error) {
        rejection = new Rejection(
          `decode failed for the key ${JSON.stringify(key)}: ${messageOf(error)}`,
        );
        break;
      }
    }
  }
  if (rejection) {
    throw rejection;
  }

  const records = builder.build();
  if (records.size !== header.records) {
    throw new SizeMismatch(
      `the answer leads to ${records.size} records instead of ${header.records}`,
    );
  }
  if (header.full) {
    await addRemovedKeys(keys, old, records, slice);
  }
  return { records, keys };
}

/** Removes all the old records. */
export async function buildEmptyUpdate<T>(
  old: ImmutableMap<T>,
  signal: AbortSignal,
): Promise<Update<T>> {
  const records = new ImmutableMap<T>();
  const keys: string[] = [];
  await addRemovedKeys(keys, old, records, new TimeSlice(signal));
  return { records, keys };
}

async function addRemovedKeys<T>(
  keys: string[],
  old: ImmutableMap<T>,
  records: ImmutableMap<T>,
  slice: TimeSlice,
): Promise<void> {
  for (const { key } of old) {
    if (slice.isOver) {
      await slice.next();
    }
    if (!records.find(key)) {
      keys.push(key);
    }
  }
}

/** An async callback would have its failures served as values, and end the process with them. */
export function refusePromise<T>(value: T, callback: string): T {
  if (value instanceof Promise) {
    value.catch(() => {});
    throw new TypeError(`\`${callback}\` must not be async`);
  }
  return value;
}
