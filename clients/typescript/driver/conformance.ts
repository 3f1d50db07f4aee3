/** The commands of the conformance suite. */

import { createHook } from "node:async_hooks";
import { setImmediate as nextTurn, setTimeout as sleep } from "node:timers/promises";
import {
  Client,
  type Dataset,
  type DatasetOptions,
  type Index,
  type Snapshot,
  type Table,
} from "../src/index.js";

const LEFTOVER_WAIT_MS = 2000;

const BY_GROUP: Index<string, string> = {
  name: "by_group",
  by(text) {
    if (text.includes("unindexable")) {
      throw new Error("cannot index this");
    }
    return /group ([a-z]+)/.exec(text)?.[1];
  },
};

export interface OpenCommand {
  nodes: string[];
  name?: string | null;
  token?: string | null;
  ca?: string | null;
  cache_dir?: string | null;
  wait_seconds: number;
  dataset: string;
  timeout_seconds: number;
  tables?: boolean;
}

export class Conformance {
  #client: Client | undefined;
  #dataset: Dataset<string> | undefined;
  #held: Snapshot<string> | undefined;
  #decodeCount = 0;
  #changes: { old: number; new: number; keys: readonly string[] }[] = [];
  #resources: Map<number, string> | undefined;
  readonly #cities: Table<string> = {
    name: "cities",
    decode: (text) => this.#decode(text),
    indexes: [BY_GROUP],
  };
  readonly #provinces: Table<string> = {
    name: "provinces",
    decode: (text) => this.#decode(text).toUpperCase(),
  };

  async open(command: OpenCommand): Promise<void> {
    this.#resources ??= trackSocketsAndTimers();
    this.#client = new Client({
      nodes: command.nodes,
      name: command.name ?? undefined,
      token: command.token ?? undefined,
      ca: command.ca ?? undefined,
      cacheDir: command.cache_dir ?? undefined,
      waitMs: command.wait_seconds * 1000,
    });
    this.#dataset = await this.#client.dataset(command.dataset, {
      ...this.#options(command.tables ?? false),
      timeoutMs: command.timeout_seconds * 1000,
    });
    this.#dataset.onChange(() => {
      throw new Error("this listener always fails");
    });
    this.#dataset.onChange((change) => {
      this.#changes.push({ old: change.old.version, new: change.new.version, keys: change.keys });
    });
  }

  state(): object {
    const dataset = this.#openDataset();
    return {
      ...describe(dataset.snapshot()),
      age_seconds: dataset.ageMs / 1000,
      error: dataset.error ?? null,
      decoded: this.#decodeCount,
      changes: this.#changes,
    };
  }

  get(key: string): object {
    return { value: this.#openDataset().get(key) ?? null };
  }

  find(group: string, held: boolean): object {
    const source = held ? this.#held : this.#openDataset();
    return { records: source && Object.fromEntries(source.find(BY_GROUP, group)) };
  }

  table(name: string, held: boolean, group: string | undefined): object {
    const source = (held && this.#held) || this.#openDataset();
    const view = source.table(name === "cities" ? this.#cities : this.#provinces);
    return group ? { records: Object.fromEntries(view.find(BY_GROUP, group)) } : describe(view);
  }

  hold(): void {
    this.#held = this.#openDataset().snapshot();
  }

  held(): object {
    if (!this.#held) {
      throw new Error("no snapshot is held");
    }
    return describe(this.#held);
  }

  async close(): Promise<object> {
    await this.#client?.close();
    const deadline = performance.now() + LEFTOVER_WAIT_MS;
    while (this.#resources?.size && performance.now() < deadline) {
      await sleep(10);
      // The hook learns that this timer has ended only in the next turn of the event loop.
      await nextTurn();
    }
    return { leftovers: [...(this.#resources?.values() ?? [])] };
  }

  #options(hasTables: boolean): DatasetOptions<string> {
    if (hasTables) {
      return {
        tables: [this.#cities, this.#provinces],
        validate: (snapshot) => validate(snapshot.table(this.#cities)),
      };
    }
    return { decode: (text) => this.#decode(text), validate, indexes: [BY_GROUP] };
  }

  #decode(text: string): string {
    this.#decodeCount++;
    if (text.includes("undecodable")) {
      throw new Error("cannot decode this");
    }
    return text;
  }

  #openDataset(): Dataset<string> {
    if (!this.#dataset) {
      throw new Error("no dataset is open");
    }
    return this.#dataset;
  }
}

async function validate(snapshot: Snapshot<string>): Promise<void> {
  if (snapshot.has("forbidden")) {
    throw new Error("has a forbidden key");
  }
  if (snapshot.find(BY_GROUP, "closed").size > 0) {
    throw new Error("has a closed group");
  }
}

function describe(snapshot: Snapshot<string>): object {
  const { version, deleted, size } = snapshot;
  const records = Object.fromEntries([...snapshot.keys()].map((key) => [key, snapshot.get(key)]));
  return { version, deleted, size, records };
}

/**
 * Returns a map that always has the types of the live sockets and timers.
 * `process.getActiveResourcesInfo` would miss those that do not keep the process alive.
 */
function trackSocketsAndTimers(): Map<number, string> {
  const resources = new Map<number, string>();
  createHook({
    init(id, type) {
      if (type === "TCPWRAP" || type === "Timeout") {
        resources.set(id, type);
      }
    },
    destroy: (id) => void resources.delete(id),
  }).enable();
  return resources;
}
