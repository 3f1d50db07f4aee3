import { Follower } from "./follower.js";
import { type ClientSettings, clientSettings, datasetSettings } from "./settings.js";
import type { ClientOptions, Dataset, DatasetOptions } from "./types.js";

/** Keeps local copies of datasets. Once they are loaded, it does not keep the process alive. */
export class Client {
  readonly #settings: ClientSettings;
  readonly #followers = new Set<{ close(): Promise<void> }>();
  #isClosed = false;

  /** Checks the options, and reads the CA file. It does not connect yet. */
  constructor(options: ClientOptions) {
    this.#settings = clientSettings(options);
  }

  /**
   * Loads a dataset, and follows it until the client is closed. Each call makes its own copy.
   *
   * It fails at the timeout, or at once if every node refuses the request.
   */
  async dataset<T = unknown>(name: string, options: DatasetOptions<T> = {}): Promise<Dataset<T>> {
    if (this.#isClosed) {
      throw new Error("the client is closed");
    }
    const follower = new Follower(datasetSettings(this.#settings, name, options));
    this.#followers.add(follower);
    try {
      return await follower.start();
    } catch (error) {
      await follower.close();
      this.#followers.delete(follower);
      throw error;
    }
  }

  /** Stops following, tells the nodes, and saves the cache. The datasets keep their last version. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await Promise.all([...this.#followers].map((follower) => follower.close()));
  }
}
