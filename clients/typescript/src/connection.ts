/** The HTTP requests for one dataset to one node. */

import http from "node:http";
import https from "node:https";
import { pipeline } from "node:stream";
import { TLSSocket } from "node:tls";
import { createGunzip } from "node:zlib";
import { BadRequest, messageOf, Refusal } from "./errors.js";
import type { Position } from "./local-copy.js";
import type { ClientSettings } from "./settings.js";

/** A connection is given up when it is silent for this much longer than the request's wait. */
const SILENCE_MARGIN_MS = 5000;
const LEAVE_TIMEOUT_MS = 1000;
const MAX_REASON_BYTES = 300;
const MAX_ERROR_BODY_BYTES = 64 * 1024;
const GUNZIP_CHUNK_BYTES = 64 * 1024;
const REFUSING_STATUSES = [400, 401, 403, 404];

export interface Question {
  readonly since: string | undefined;
  readonly waitMs: number;
  readonly rejected: { readonly cursor: string; readonly reason: string } | undefined;
}

export interface Reply {
  readonly kind: "changes" | "unchanged" | "deleted";
  /** The version that the node serves, if the headers name it. */
  readonly position: Position | undefined;
  /** Why another node may serve better. */
  readonly stale: string | undefined;
  /** The uncompressed body. Only a reply with changes has one to read. */
  readonly body: AsyncIterable<Buffer>;
}

export class Connection {
  readonly node: string;
  readonly #datasetUrl: string;
  readonly #token: string | undefined;
  readonly #caPem: string | undefined;
  /** The query parameters that name this client. There are none if it is anonymous. */
  readonly #identity: Record<string, string>;
  readonly #transport: typeof http | typeof https;
  readonly #agent: http.Agent;
  #hasReplied = false;

  constructor(node: string, dataset: string, instance: string, settings: ClientSettings) {
    const { name, token, caPem } = settings;
    this.node = node;
    this.#datasetUrl = `${node}/v1/datasets/${dataset}`;
    this.#token = token;
    this.#caPem = caPem;
    this.#identity = name === undefined ? {} : { client: name, instance };
    this.#transport = node.startsWith("https:") ? https : http;
    this.#agent = new this.#transport.Agent({ keepAlive: true });
  }

  /** Asks for changes. The caller must read their body to its end, or call `disconnect`. */
  async ask({ since, waitMs, rejected }: Question, signal: AbortSignal): Promise<Reply> {
    const query = new URLSearchParams({
      ...(since !== undefined && { since }),
      wait: `${waitMs}ms`,
      ...this.#identity,
      ...(rejected && { rejected: rejected.cursor, reason: cutReason(rejected.reason) }),
    });
    const response = await this.#send(`changes?${query}`, { signal }, waitMs + SILENCE_MARGIN_MS);
    const position = positionOf(response);
    const body = bodyOf(response);
    const kind = await this.#kindOf(response.statusCode ?? 0, body);
    this.#hasReplied = true;
    return { kind, position, stale: headerOf(response, "snapsync-stale"), body };
  }

  /** Closes the sockets. The next request opens a new one. */
  disconnect(): void {
    this.#agent.destroy();
  }

  /** Tells the node not to wait for this client any more, if the node knows of it. */
  async leave(): Promise<void> {
    this.disconnect();
    if (!this.#hasReplied || !this.#identity.client) {
      return;
    }
    const timeout = new AbortController();
    const timer = setTimeout(() => timeout.abort(), LEAVE_TIMEOUT_MS);
    try {
      const path = `clients?${new URLSearchParams(this.#identity)}`;
      const options = { method: "DELETE", agent: false, signal: timeout.signal };
      const response = await this.#send(path, options, LEAVE_TIMEOUT_MS);
      response.destroy();
    } catch {
      // The node notices by itself that the client has gone, only later.
    } finally {
      clearTimeout(timer);
    }
  }

  #send(
    path: string,
    options: http.RequestOptions,
    maxSilenceMs: number,
  ): Promise<http.IncomingMessage> {
    const headers = {
      "accept-encoding": "gzip",
      ...(this.#token !== undefined && { authorization: `Bearer ${this.#token}` }),
    };
    return new Promise((resolve, reject) => {
      const url = `${this.#datasetUrl}/${path}`;
      const request = this.#transport.request(url, {
        agent: this.#agent,
        // This is not an option of the agent, because `leave` does not use the agent.
        ca: this.#caPem,
        headers,
        timeout: maxSilenceMs,
        ...options,
      });
      let response: http.IncomingMessage | undefined;
      request.on("socket", (socket) => {
        // A client that is never closed must not keep the process alive.
        socket.unref();
        if (socket instanceof TLSSocket && socket.connecting) {
          // Node doubles the timeout if a write is waiting for the handshake.
          socket.once("secureConnect", () => request.end());
        } else {
          request.end();
        }
      });
      request.on("timeout", () => {
        (response ?? request).destroy(
          new Error(`the connection was silent for ${maxSilenceMs} ms`),
        );
      });
      request.on("error", reject);
      request.on("response", (received) => {
        response = received;
        resolve(received);
      });
    });
  }

  /** Says what a reply with this status is, or throws the node's error. */
  async #kindOf(status: number, body: AsyncIterable<Buffer>): Promise<Reply["kind"]> {
    if (status === 200) {
      return "changes";
    }
    // Reading even an empty body frees the socket for the next request.
    const error = await readError(body);
    if (status === 204) {
      return "unchanged";
    }
    if (status === 404 && error?.code === "deleted") {
      return "deleted";
    }
    const detail = error ? ` ${error.code}: ${error.message}` : "";
    const message = `HTTP ${status}${this.#token ? detail.replaceAll(this.#token, "***") : detail}`;
    if (error?.code === "bad_request") {
      throw new BadRequest(message);
    }
    throw REFUSING_STATUSES.includes(status) ? new Refusal(message) : new Error(message);
  }
}

function headerOf(response: http.IncomingMessage, name: string): string | undefined {
  return response.headers[name]?.toString();
}

function positionOf(response: http.IncomingMessage): Position | undefined {
  const version = Number(headerOf(response, "snapsync-version"));
  const cursor = headerOf(response, "snapsync-cursor");
  const ageMs = Number(headerOf(response, "snapsync-age")) * 1000;
  if (cursor === undefined || Number.isNaN(version) || Number.isNaN(ageMs)) {
    return undefined;
  }
  return { version, cursor, confirmedAt: performance.now() - ageMs };
}

async function* bodyOf(response: http.IncomingMessage): AsyncGenerator<Buffer> {
  const isCompressed =
    headerOf(response, "content-encoding") === "gzip" && response.statusCode !== 204;
  try {
    // An error in the pipeline also ends the iteration, so its callback has nothing to do.
    yield* isCompressed
      ? pipeline(response, createGunzip({ chunkSize: GUNZIP_CHUNK_BYTES }), () => {})
      : response;
  } catch (error) {
    throw new Error(`the answer was cut: ${messageOf(error)}`);
  }
}

/** Returns the node's own error, or nothing if the body is something else, like a proxy's page. */
async function readError(
  body: AsyncIterable<Buffer>,
): Promise<{ code: unknown; message: unknown } | undefined> {
  let bytes = Buffer.alloc(0);
  for await (const chunk of body) {
    bytes = Buffer.concat([bytes, chunk]);
    if (bytes.length > MAX_ERROR_BODY_BYTES) {
      return undefined;
    }
  }
  try {
    return JSON.parse(bytes.toString()).error;
  } catch {
    return undefined;
  }
}

/** Cuts a reason to the length that a node keeps, between two characters. */
function cutReason(reason: string): string {
  const { read } = new TextEncoder().encodeInto(reason, new Uint8Array(MAX_REASON_BYTES));
  return reason.slice(0, read);
}
