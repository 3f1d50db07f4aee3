/** Checks the caller's options, and fills in the defaults. */

import { X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { messageOf } from "./errors.js";
import { tableDecoder } from "./tables.js";
import type { ClientOptions, DatasetOptions, Index, Snapshot, Table } from "./types.js";

const DEFAULT_WAIT_MS = 25_000;
const MAX_WAIT_MS = 60_000;
const DEFAULT_TIMEOUT_MS = 30_000;
/** Node's timers fire at once when their delay is longer than this. */
const MAX_TIMER_MS = 2 ** 31 - 1;
const MAX_NAME_BYTES = 128;
const DATASET_NAME = /^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}$/;
const TABLE_NAME = /^[A-Za-z0-9_-]+$/;

export interface ClientSettings {
  /** The URLs of the nodes, with no slash at the end. */
  readonly nodes: readonly string[];
  readonly name: string | undefined;
  readonly token: string | undefined;
  /** The text of the CA file. */
  readonly caPem: string | undefined;
  readonly cacheDir: string | undefined;
  readonly waitMs: number;
  readonly warn: (message: string) => void;
}

export interface DatasetSettings<T> extends ClientSettings {
  readonly dataset: string;
  readonly decode: (text: string, key: string) => T;
  readonly validate: ((snapshot: Snapshot<T>) => unknown) | undefined;
  readonly indexes: readonly Index<T>[];
  readonly tables: readonly Table<unknown>[];
  readonly timeoutMs: number;
}

export function clientSettings(options: ClientOptions): ClientSettings {
  const { nodes, name, token, ca, cacheDir, waitMs = DEFAULT_WAIT_MS, logger = console } = options;
  if (!Array.isArray(nodes) || nodes.length === 0) {
    throw new TypeError("`nodes` must be an array of at least one URL");
  }
  if (
    name !== undefined &&
    (!/^\P{Cc}+$/u.test(name) || Buffer.byteLength(name) > MAX_NAME_BYTES)
  ) {
    throw new TypeError(`\`name\` must have 1 to ${MAX_NAME_BYTES} bytes and no control character`);
  }
  if (token !== undefined && !/^[ -~]+$/.test(token)) {
    throw new TypeError("`token` must be printable ASCII, and not empty");
  }
  if (!(waitMs >= 1 && waitMs <= MAX_WAIT_MS)) {
    throw new RangeError(`\`waitMs\` must be from 1 to ${MAX_WAIT_MS}, but is ${waitMs}`);
  }
  return {
    nodes: [...new Set(nodes.map(nodeUrl))],
    name,
    token,
    caPem: ca === undefined ? undefined : readCa(ca),
    cacheDir: cacheDir === undefined ? undefined : resolve(cacheDir),
    waitMs: Math.round(waitMs),
    warn: (message) => logger.warn(`snapsync: ${message}`),
  };
}

export function datasetSettings<T>(
  client: ClientSettings,
  dataset: string,
  options: DatasetOptions<T>,
): DatasetSettings<T> {
  const { decode = JSON.parse, validate, indexes = [], timeoutMs = DEFAULT_TIMEOUT_MS } = options;
  if (typeof dataset !== "string" || !DATASET_NAME.test(dataset)) {
    throw new TypeError(`the dataset name ${JSON.stringify(dataset)} must match ${DATASET_NAME}`);
  }
  checkIndexes(indexes);
  const tables = checkedTables(options);
  const decodeByTable = tableDecoder(tables);
  if (!(timeoutMs > 0)) {
    throw new RangeError(`\`timeoutMs\` must be more than 0, but is ${timeoutMs}`);
  }
  return {
    ...client,
    dataset,
    decode:
      tables.length > 0 ? (text, key) => decodeByTable(text, key) as T : (text) => decode(text),
    validate,
    indexes,
    tables,
    timeoutMs: Math.min(timeoutMs, MAX_TIMER_MS),
    warn: (message) => client.warn(`${dataset}: ${message}`),
  };
}

function checkIndexes(indexes: unknown): void {
  if (!Array.isArray(indexes) || !indexes.every((index) => typeof index?.by === "function")) {
    throw new TypeError("`indexes` must be an array of objects with a `name` and a function `by`");
  }
}

function checkedTables<T>({ tables = [], decode, indexes }: DatasetOptions<T>): Table<unknown>[] {
  if (!Array.isArray(tables) || !tables.every((table) => typeof table?.name === "string")) {
    throw new TypeError("`tables` must be an array of objects with a `name`");
  }
  if (tables.length > 0 && (decode || indexes?.length)) {
    throw new TypeError("with `tables`, set `decode` and `indexes` on each table instead");
  }
  const seen = new Set<string>();
  for (const table of tables) {
    if (!TABLE_NAME.test(table.name) || seen.has(table.name)) {
      const name = JSON.stringify(table.name);
      throw new TypeError(`the table name ${name} must be unique and match ${TABLE_NAME}`);
    }
    seen.add(table.name);
    checkIndexes(table.indexes ?? []);
  }
  return tables;
}

function readCa(path: string): string {
  // Node's own option takes the text. The errors below must not quote it, as it may include a key.
  if (typeof path !== "string" || path.includes("-----BEGIN")) {
    throw new TypeError("`ca` must be the path of a PEM file, not its contents");
  }
  let pem: string;
  try {
    pem = readFileSync(path, "utf8");
  } catch (cause) {
    throw new Error(`cannot read the CA file ${path}: ${messageOf(cause)}`, { cause });
  }
  try {
    // Node's TLS accepts any text without an error, and trusts its own certificates if it is empty.
    new X509Certificate(pem);
  } catch (cause) {
    throw new Error(`the CA file ${path} is not a PEM file of certificates`, { cause });
  }
  return pem;
}

/** The errors do not quote the URL, because it may contain a password. */
function nodeUrl(text: string, index: number): string {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.protocol !== "http:" && url?.protocol !== "https:") {
    throw new TypeError(`\`nodes[${index}]\` must be an http:// or https:// URL`);
  }
  if (url.username || url.password || url.search || url.hash) {
    throw new TypeError(
      `\`nodes[${index}]\` must be a URL with no user, password, query or fragment`,
    );
  }
  return url.origin + url.pathname.replace(/\/+$/, "");
}
