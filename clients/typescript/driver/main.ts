/** Lets the conformance suite and the benchmark use the client: one JSON command on each line. */

import { Benchmark } from "./benchmark.js";
import { Conformance, type OpenCommand } from "./conformance.js";

type Command =
  | ({ op: "open" } & OpenCommand)
  | { op: "state" | "hold" | "held" | "close" }
  | { op: "get"; key: string }
  | { op: "find"; group: string; held: boolean }
  | { op: "table"; table: string; held: boolean; group?: string }
  | { op: "follow"; nodes: string[]; dataset: string }
  | { op: "time_reads"; reads: number };

const conformance = new Conformance();
const benchmark = new Benchmark((version) => print({ changed: version }));

function print(answer: object): void {
  process.stdout.write(`${JSON.stringify(answer)}\n`);
}

async function execute(command: Command): Promise<object> {
  switch (command.op) {
    case "open":
      await conformance.open(command);
      return { ok: true };
    case "state":
      return conformance.state();
    case "get":
      return conformance.get(command.key);
    case "find":
      return conformance.find(command.group, command.held);
    case "table":
      return conformance.table(command.table, command.held, command.group);
    case "hold":
      conformance.hold();
      return { ok: true };
    case "held":
      return conformance.held();
    case "close":
      await benchmark.close();
      return conformance.close();
    case "follow":
      await benchmark.follow(command.nodes, command.dataset);
      return { ok: true };
    case "time_reads":
      return benchmark.timeReads(command.reads);
    default:
      throw new Error(`unknown command: ${JSON.stringify(command)}`);
  }
}

/** Newer versions of `node:readline` also end a line at U+2028, which a key may contain. */
async function* commandLines(): AsyncGenerator<string> {
  let unfinished = "";
  for await (const chunk of process.stdin.setEncoding("utf8")) {
    const lines = (unfinished + chunk).split("\n");
    unfinished = lines.pop() ?? "";
    yield* lines;
  }
}

async function main(): Promise<void> {
  for await (const line of commandLines()) {
    print(await execute(JSON.parse(line)).catch((error: Error) => ({ error: error.message })));
  }
}

void main();
