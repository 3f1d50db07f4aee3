/** Keeps a local copy current: asks one node for changes, and moves on when that node fails. */

import { randomBytes, randomInt } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { type Answer, readAnswer } from "./answer.js";
import { CacheFile } from "./cache-file.js";
import { Connection, type Reply } from "./connection.js";
import { BadRequest, messageOf, Refusal, Rejection } from "./errors.js";
import { DatasetHandle, LocalCopy, type Position } from "./local-copy.js";
import type { DatasetSettings } from "./settings.js";
import type { Dataset } from "./types.js";
import { SizeMismatch } from "./update.js";

const FIRST_BACKOFF_MS = 100;
const MAX_BACKOFF_MS = 5000;
/** How long the nodes have to bring a cached version up to date, before it is served as it is. */
const CACHE_GRACE_MS = 2000;
/** The least time between two requests that wait, if the first one brings nothing. */
const MIN_POLL_INTERVAL_MS = 100;
const CLOSED = "the client is closed";

export class Follower<T> {
  readonly #settings: DatasetSettings<T>;
  readonly #stop = new AbortController();
  readonly #connections: Connection[];
  readonly #copy: LocalCopy<T>;
  readonly #cache: CacheFile | undefined;
  /** The last failure of each node that has failed since the last good reply. */
  readonly #failures = new Map<Connection, unknown>();
  #lastFailure: string | undefined;
  #rejected: (Position & { readonly reason: string }) | undefined;
  #needsFullAnswer = false;
  /** Ends the wait in `start`, which then succeeds if a version is served. */
  #endStart = (): void => {};
  #running: Promise<void> | undefined;
  #closing: Promise<void> | undefined;

  constructor(settings: DatasetSettings<T>) {
    const { nodes, dataset, cacheDir, warn } = settings;
    const instance = randomBytes(8).toString("hex");
    const connections = nodes.map((node) => new Connection(node, dataset, instance, settings));
    const first = randomInt(connections.length);
    this.#settings = settings;
    this.#connections = [...connections.slice(first), ...connections.slice(0, first)];
    this.#copy = new LocalCopy(settings, this.#stop.signal);
    this.#cache = cacheDir === undefined ? undefined : new CacheFile(cacheDir, dataset, warn);
  }

  /** Starts following, and returns once a version is served. If it fails, call `close`. */
  async start(): Promise<Dataset<T>> {
    // This timer also keeps the process alive while the caller waits. The sockets do not.
    const timer = setTimeout(() => this.#endStart(), this.#settings.timeoutMs);
    await new Promise<void>((resolve) => {
      this.#endStart = resolve;
      this.#running = this.#run();
    });
    clearTimeout(timer);
    if (this.#stop.signal.aborted || !this.#copy.position || this.#haveAllRefused()) {
      throw new Error(`cannot load the dataset ${this.#settings.dataset}: ${this.#whyNotLoaded()}`);
    }
    return new DatasetHandle(this.#copy, () => this.#error());
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    this.#stop.abort();
    this.#endStart();
    const leaving = this.#connections.map((connection) => connection.leave());
    await this.#running;
    await Promise.all([...leaving, this.#cache?.close()]);
  }

  async #run(): Promise<void> {
    const { signal } = this.#stop;
    await this.#cache?.load(this.#apply, signal);
    const graceTimer = this.#copy.position && setTimeout(this.#endStart, CACHE_GRACE_MS).unref();

    let backoffMs = FIRST_BACKOFF_MS;
    for (const connection of cycle(this.#connections)) {
      try {
        // The first request does not wait, to learn at once whether the node is stale.
        for (let waitMs = 0; ; waitMs = this.#settings.waitMs) {
          signal.throwIfAborted();
          const askedAt = performance.now();
          const before = this.#progress();
          await this.#poll(connection, waitMs);
          backoffMs = FIRST_BACKOFF_MS;
          // A node or a proxy that does not wait must not make us spin.
          const pauseMs = askedAt + MIN_POLL_INTERVAL_MS - performance.now();
          if (waitMs > 0 && pauseMs > 0 && this.#progress() === before) {
            await sleep(pauseMs, undefined, { signal, ref: false });
          }
        }
      } catch (error) {
        connection.disconnect();
        if (signal.aborted) {
          break;
        }
        this.#noteFailure(connection, error);
      }
      // An abort ends this wait early, and then ends the loop above.
      await sleep(Math.random() * backoffMs, undefined, { signal, ref: false }).catch(() => {});
      // The wait stays short while some node has not been tried.
      if (this.#failures.size === this.#connections.length) {
        backoffMs = Math.min(backoffMs * 2, MAX_BACKOFF_MS);
      }
    }
    clearTimeout(graceTimer);
  }

  /** Returns a text that changes whenever a version is taken or rejected. */
  #progress(): string {
    return `${this.#copy.position?.cursor} ${this.#rejected?.cursor}`;
  }

  /** Sends one request, and acts on the reply. It throws if another node should be tried. */
  async #poll(connection: Connection, waitMs: number): Promise<void> {
    const wasLoaded = this.#copy.position !== undefined;
    const reply = await this.#ask(connection, waitMs);
    if (reply.kind === "changes") {
      await this.#takeChanges(reply.body);
    } else if (reply.kind === "deleted") {
      await this.#takeDelete(reply);
    }
    if (reply.position) {
      this.#copy.confirm(reply.position);
    }

    // A stale node's version is good enough to start with, but does not show that a cache is current.
    if (this.#copy.position && !this.#needsFullAnswer && !(reply.stale && wasLoaded)) {
      this.#endStart();
    }
    if (reply.stale) {
      throw new Error(`the node is stale: ${reply.stale}`);
    }
    this.#failures.clear();
    this.#lastFailure = undefined;
  }

  async #ask(connection: Connection, waitMs: number): Promise<Reply> {
    const since = this.#needsFullAnswer ? undefined : this.#copy.position?.cursor;
    try {
      return await connection.ask({ since, waitMs, rejected: this.#rejected }, this.#stop.signal);
    } catch (error) {
      if (!(error instanceof BadRequest) || since === undefined) {
        throw error;
      }
      // The cursor may come from a damaged cache file.
      this.#needsFullAnswer = true;
      return this.#ask(connection, waitMs);
    }
  }

  async #takeChanges(body: AsyncIterable<Buffer>): Promise<void> {
    const receivedAt = performance.now();
    const answer = await readAnswer(body);
    const { version, cursor, ageMs, full } = answer.header;
    const position = { version, cursor, confirmedAt: receivedAt - ageMs };
    if (!full && (this.#needsFullAnswer || !this.#copy.position)) {
      throw new Error("the node sent only changes, where all records were asked for");
    }
    try {
      await this.#take(
        position,
        () => this.#cache?.record(answer, position, this.#apply) ?? this.#apply(answer, position),
      );
    } catch (error) {
      if (full || !(error instanceof SizeMismatch)) {
        throw error;
      }
      this.#settings.warn(`${error.message}, so all records are loaded again`);
      this.#needsFullAnswer = true;
    }
  }

  readonly #apply = (answer: Answer, position: Position): Promise<void> =>
    this.#copy.apply(answer, position);

  async #takeDelete({ position }: Reply): Promise<void> {
    if (!this.#copy.position || !position) {
      throw new Refusal("HTTP 404 deleted: an operator has deleted the dataset");
    }
    if (
      position.cursor === this.#copy.position.cursor ||
      position.cursor === this.#rejected?.cursor
    ) {
      return;
    }
    await this.#take(position, async () => {
      await this.#copy.applyDelete(position);
      this.#cache?.remove();
    });
  }

  /** Tries to switch to a version, and remembers it if `decode` or `validate` rejects it. */
  async #take(position: Position, switchToIt: () => Promise<void>): Promise<void> {
    if (position.version < this.#copy.snapshot.version) {
      throw new Error(`the node is behind, at version ${position.version}`);
    }
    if (position.cursor === this.#rejected?.cursor) {
      throw new Error(`the node sent the rejected version ${position.version} again`);
    }
    try {
      await switchToIt();
    } catch (error) {
      if (!(error instanceof Rejection)) {
        throw error;
      }
      this.#rejected = { ...position, reason: error.message };
      this.#settings.warn(`version ${position.version} was rejected: ${error.message}`);
      return;
    }
    this.#needsFullAnswer = false;
    if (this.#rejected && position.version >= this.#rejected.version) {
      this.#rejected = undefined;
    }
  }

  #noteFailure(connection: Connection, error: unknown): void {
    this.#lastFailure = `${connection.node}: ${messageOf(error)}`;
    const isRepeated = messageOf(this.#failures.get(connection)) === messageOf(error);
    if (this.#copy.position && !isRepeated) {
      this.#settings.warn(this.#lastFailure);
    }
    this.#failures.set(connection, error);

    const haveAllFailed = this.#failures.size === this.#connections.length;
    if ((haveAllFailed && this.#copy.position) || this.#haveAllRefused()) {
      this.#endStart();
    }
  }

  #haveAllRefused(): boolean {
    return this.#connections.every((each) => this.#failures.get(each) instanceof Refusal);
  }

  #error(): string | undefined {
    if (this.#stop.signal.aborted) {
      return CLOSED;
    }
    // The listeners of a newer version run before the rejection is forgotten.
    const rejected = this.#rejected;
    const isCurrent = rejected && rejected.version >= this.#copy.snapshot.version;
    const rejection = isCurrent && `version ${rejected.version} was rejected: ${rejected.reason}`;
    return [rejection, this.#lastFailure].filter(Boolean).join("; ") || undefined;
  }

  #whyNotLoaded(): string | undefined {
    if (this.#stop.signal.aborted || this.#rejected) {
      return this.#error();
    }
    const causes = this.#connections.map((connection) => {
      const cause =
        this.#failures.get(connection) ?? `no version within ${this.#settings.timeoutMs} ms`;
      return `${connection.node}: ${messageOf(cause)}`;
    });
    return causes.join("; ");
  }
}

function* cycle<T>(items: readonly T[]): Generator<T> {
  for (;;) {
    yield* items;
  }
}
