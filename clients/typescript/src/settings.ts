/** Checks the caller's options, and fills in the defaults. */

import { resolve } from "node:path";
import type { ClientOptions, DatasetOptions, Index, Snapshot } from "./types.js";

const DEFAULT_WAIT_MS = 25_000;
const MAX_WAIT_MS = 60_000;
const DEFAULT_TIMEOUT_MS = 30_000;
/** Node's timers fire at once when their delay is longer than this. */
const MAX_TIMER_MS = 2 ** 31 - 1;
const MAX_NAME_BYTES = 128;
const DATASET_NAME = /^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}$/;

export interface ClientSettings {
  /** The URLs of the nodes, with no slash at the end. */
  readonly nodes: readonly string[];
  readonly name: string | undefined;
  readonly token: string | undefined;
  readonly cacheDir: string | undefined;
  readonly waitMs: number;
  readonly warn: (message: string) => void;
}

export interface DatasetSettings<T> extends ClientSettings {
  readonly dataset: string;
  readonly decode: (text: string) => T;
  readonly validate: ((snapshot: Snapshot<T>) => unknown) | undefined;
  readonly indexes: readonly Index<T>[];
  readonly timeoutMs: number;
}

export function clientSettings(options: ClientOptions): ClientSettings {
  const { nodes, name, token, cacheDir, waitMs = DEFAULT_WAIT_MS, logger = console } = options;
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
  if (!Array.isArray(indexes) || !indexes.every((index) => typeof index?.by === "function")) {
    throw new TypeError("`indexes` must be an array of objects with a `name` and a function `by`");
  }
  if (!(timeoutMs > 0)) {
    throw new RangeError(`\`timeoutMs\` must be more than 0, but is ${timeoutMs}`);
  }
  return {
    ...client,
    dataset,
    decode,
    validate,
    indexes,
    timeoutMs: Math.min(timeoutMs, MAX_TIMER_MS),
    warn: (message) => client.warn(`${dataset}: ${message}`),
  };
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
