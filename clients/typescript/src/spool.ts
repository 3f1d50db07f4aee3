import { type FileHandle, mkdir, open, rm } from "node:fs/promises";
import { dirname } from "node:path";

/**
 * A file that takes an answer while it arrives. Its name is removed at once, so nothing is left
 * behind if the process ends. Its methods never throw: after a failure it reports the error, and
 * drops all that follows.
 */
export class Spool {
  readonly #onError: (error: unknown) => void;
  #file: FileHandle | undefined;

  constructor(onError: (error: unknown) => void) {
    this.#onError = onError;
  }

  /** The file, if it has all that was appended. The caller who takes it must close it. */
  get file(): FileHandle | undefined {
    return this.#file;
  }

  async open(path: string): Promise<void> {
    try {
      await mkdir(dirname(path), { recursive: true });
      this.#file = await open(path, "wx+");
      await rm(path);
    } catch (error) {
      this.#onError(error);
      await this.discard();
    }
  }

  async append(data: Buffer | string): Promise<void> {
    try {
      await this.#file?.appendFile(data);
    } catch (error) {
      this.#onError(error);
      await this.discard();
    }
  }

  async discard(): Promise<void> {
    await this.#file?.close().catch(this.#onError);
    this.#file = undefined;
  }
}
