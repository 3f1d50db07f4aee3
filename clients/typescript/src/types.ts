export interface ClientOptions {
  /** The URLs of the nodes. The client starts at a random one. */
  nodes: readonly string[];
  /** With a name, `snapsync status` shows this client and `publish --wait` waits for it. */
  name?: string | undefined;
  /** The bearer token that the nodes require. */
  token?: string | undefined;
  /**
   * The path of a PEM file with the only certificates to trust for https nodes. The default is to
   * trust Node's own.
   */
  ca?: string | undefined;
  /** A folder that keeps each dataset, so that the client can start while all nodes are down. */
  cacheDir?: string | undefined;
  /** How long a node may hold a request while nothing changes. The default is 25,000. */
  waitMs?: number | undefined;
  /** Receives failures, rejections and the errors of listeners. The default is `console`. */
  logger?: Logger | undefined;
}

export interface Logger {
  warn(message: string): void;
}

export interface DatasetOptions<T> {
  /**
   * Turns a record's exact JSON text into your type. It must not be async. If it throws, the
   * version is rejected. The default is `JSON.parse`.
   */
  decode?: ((text: string) => T) | undefined;
  /**
   * Checks a version before it is served. It may be async. If it throws or returns `false`, the
   * version is rejected.
   */
  validate?: ((snapshot: Snapshot<T>) => unknown) | undefined;
  /** The indexes to keep for each version. They are ready when `validate` gets it. */
  indexes?: readonly Index<T>[] | undefined;
  /** Gives each of these tables its own type, in place of `decode` and `indexes`. */
  // biome-ignore lint/suspicious/noExplicitAny: Each table has a different type of record.
  tables?: readonly Table<any>[] | undefined;
  /** How long to wait for the first version. The default is 30,000. */
  timeoutMs?: number | undefined;
}

/**
 * Gives a type to the records whose keys start with its name and a colon. Pass the same object to
 * `tables` and to `table`.
 */
export interface Table<T> extends Pick<DatasetOptions<T>, "decode" | "indexes"> {
  readonly name: string;
}

export type IndexValue = string | number | bigint | boolean;

/** Groups records by a value. Pass the same object to `indexes` and to `find`. */
export interface Index<T, V extends IndexValue = IndexValue> {
  /** The name in errors. */
  readonly name: string;
  /**
   * Returns a record's value, or nothing to leave the record out. It is called once for each new or
   * changed record, and must not be async. If it throws, the version is rejected.
   */
  readonly by: (record: T) => V | null | undefined;
}

/** The records of one version, in no particular order. A snapshot never changes. */
export interface Snapshot<T> extends ReadonlyMap<string, T> {
  readonly version: number;
  /** Whether this version deleted the whole dataset. It then has no records. */
  readonly deleted: boolean;
  /** Returns the records that have this value in one of the dataset's indexes. There may be none. */
  find<V extends IndexValue>(index: Index<T, V>, value: V): ReadonlyMap<string, T>;
  /** Returns one table of this version, by its keys without the table's name. */
  table<R>(table: Table<R>): Snapshot<R>;
}

/** A switch from one version to another. */
export interface Change<T> {
  readonly old: Snapshot<T>;
  readonly new: Snapshot<T>;
  /** The keys of the records that were added, changed or removed. */
  readonly keys: readonly string[];
}

/** A local copy of a dataset, which follows the nodes. Reading it does no I/O. */
export interface Dataset<T> {
  get(key: string): T | undefined;
  has(key: string): boolean;
  /** Does what `find` of a snapshot does, on the current version. */
  find<V extends IndexValue>(index: Index<T, V>, value: V): ReadonlyMap<string, T>;
  /** Does what `table` of a snapshot does, on the current version. */
  table<R>(table: Table<R>): Snapshot<R>;
  readonly size: number;
  readonly version: number;
  /** The time since the source was last seen to have these records. */
  readonly ageMs: number;
  /** Why the copy is not following the nodes now, or `undefined` if all is well. */
  readonly error: string | undefined;
  /** Returns the current version, for reads that must agree with each other across an `await`. */
  snapshot(): Snapshot<T>;
  /**
   * Calls the listener after each switch, and returns a function that removes it. An async
   * listener is not waited for. A listener's failure is logged, and harms nothing.
   */
  onChange(listener: (change: Change<T>) => unknown): () => void;
}
