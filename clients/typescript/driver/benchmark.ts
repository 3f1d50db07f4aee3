/** The commands of the benchmark. */

import { Client, type Dataset } from "../src/index.js";

const LOAD_TIMEOUT_MS = 300_000;
const ROUNDS = 3;

interface Product {
  readonly title: string;
  readonly price: number;
  readonly stock: number;
}

export class Benchmark {
  readonly #onChange: (version: number) => void;
  #client: Client | undefined;
  #products: Dataset<Product> | undefined;

  constructor(onChange: (version: number) => void) {
    this.#onChange = onChange;
  }

  async follow(nodes: string[], dataset: string): Promise<void> {
    this.#client = new Client({ nodes });
    this.#products = await this.#client.dataset(dataset, { decode, timeoutMs: LOAD_TIMEOUT_MS });
    this.#products.onChange((change) => this.#onChange(change.new.version));
  }

  timeReads(count: number): object {
    const products = this.#products;
    if (!products) {
      throw new Error("no dataset is followed");
    }
    const map = new Map(products.snapshot());
    const keys = randomCopies([...map.keys()], count);
    // The warm-up.
    meanReadNs(products, keys);
    meanReadNs(map, keys);

    let clientNs = 0;
    let mapNs = 0;
    for (let round = 0; round < ROUNDS; round++) {
      clientNs += meanReadNs(products, keys) / ROUNDS;
      mapNs += meanReadNs(map, keys) / ROUNDS;
    }
    return { client_ns: clientNs, map_ns: mapNs };
  }

  async close(): Promise<void> {
    await this.#client?.close();
  }
}

function decode(text: string): Product {
  const { title, price, stock } = JSON.parse(text);
  return { title, price, stock };
}

/** Picks seeded random keys. They are copies, as keys that arrive in requests would be. */
function randomCopies(keys: string[], count: number): string[] {
  let state = 1;
  return Array.from({ length: count }, () => {
    // This is the Park-Miller generator.
    state = (state * 48_271) % 0x7fff_ffff;
    return Buffer.from(keys[state % keys.length] ?? "").toString();
  });
}

function meanReadNs(products: Pick<Dataset<Product>, "get">, keys: string[]): number {
  const startedAt = performance.now();
  let found = 0;
  for (const key of keys) {
    if (products.get(key) !== undefined) {
      found++;
    }
  }
  const elapsedMs = performance.now() - startedAt;
  if (found !== keys.length) {
    throw new Error(`only ${found} of ${keys.length} keys were found`);
  }
  return (elapsedMs * 1e6) / keys.length;
}
