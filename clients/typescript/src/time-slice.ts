import { setImmediate } from "node:timers/promises";

const SLICE_MS = 5;

/** Divides long work into slices, so that the event loop can do other work between them. */
export class TimeSlice {
  readonly #signal: AbortSignal;
  #endsAt = performance.now() + SLICE_MS;

  constructor(signal: AbortSignal) {
    this.#signal = signal;
  }

  get isOver(): boolean {
    return performance.now() > this.#endsAt;
  }

  /** Lets the event loop run, and starts the next slice. It throws if the work was aborted. */
  async next(): Promise<void> {
    await setImmediate();
    this.#signal.throwIfAborted();
    this.#endsAt = performance.now() + SLICE_MS;
  }
}
