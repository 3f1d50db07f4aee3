/**
 * Keeps local copies of snapsync datasets.
 *
 * `client` starts a `follower` for each dataset. The follower asks a `connection` for changes,
 * reads the `answer`, builds an `update` on an `immutable-map`, and hands it to the `local-copy`,
 * which updates the `indexes` and `tables` and serves it as a `snapshot`. `cache-file` keeps the
 * served version on disk.
 */

export { Client } from "./client.js";
export type {
  Change,
  ClientOptions,
  Dataset,
  DatasetOptions,
  Index,
  IndexValue,
  Logger,
  Snapshot,
  Table,
} from "./types.js";
