import { inspect } from "node:util";

/** Says that `decode`, an index or `validate` does not accept a version. */
export class Rejection extends Error {}

/** Says that a node will not serve this client, however often it asks. */
export class Refusal extends Error {}

/** Says that a node cannot use one of the request's parameters. */
export class BadRequest extends Refusal {}

/** Describes anything that can be thrown. */
export function messageOf(error: unknown): string {
  // A host with several addresses fails with one error for each, and no message of its own.
  if (error instanceof AggregateError && !error.message) {
    return error.errors.map(messageOf).join(", ");
  }
  if (error instanceof Error) {
    return error.message || error.name;
  }
  return typeof error === "string" ? error : inspect(error);
}
