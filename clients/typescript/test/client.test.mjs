// What is special to Node: promises and the event loop. The conformance suite covers the rest.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { Client } from "snapsync";

/** Starts a server that answers each request with the next version that the test publishes. */
async function startFeed(context) {
  const answers = [];
  const waiting = [];
  const queries = [];
  const deliver = () => answers.length > 0 && waiting.shift()?.end(answers.shift());
  const server = createServer((request, response) => {
    queries.push(new URL(request.url, url).searchParams);
    waiting.push(response);
    deliver();
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${server.address().port}`;
  const warnings = [];
  const client = new Client({ nodes: [url], logger: { warn: (text) => warnings.push(text) } });
  context.after(async () => {
    await client.close();
    server.close().closeAllConnections();
  });

  function publish(version, keys) {
    const header = {
      version,
      records: keys.length,
      full: true,
      cursor: `c${version}`,
      age_seconds: 0,
    };
    const lines = [header, ...keys.map((key) => ({ key, value: { key } })), { end: keys.length }];
    answers.push(lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
    deliver();
  }
  return { url, client, publish, queries, warnings };
}

async function waitUntil(condition) {
  const deadline = Date.now() + 30_000;
  while (!condition()) {
    assert.ok(Date.now() < deadline, `timed out on ${condition}`);
    await sleep(5);
  }
}

test("an async validate rejects a version by throwing or by returning false", async (context) => {
  const { client, publish, queries } = await startFeed(context);
  async function validate(snapshot) {
    await sleep(1);
    assert.ok(!snapshot.has("bad"), "😀".repeat(100));
    return snapshot.size > 0;
  }
  publish(1, ["a"]);
  const items = await client.dataset("items", { validate });

  publish(2, ["bad"]);
  publish(3, []);
  await waitUntil(() => queries.length === 4);
  assert.equal(queries[2].get("reason"), `validate failed: ${"😀".repeat(70)}`);
  assert.equal(items.error, "version 3 was rejected: validate returned false");
  assert.equal(items.version, 1);

  publish(4, ["b"]);
  await waitUntil(() => items.version === 4);
  assert.equal(items.error, undefined);
});

test("an async decode is refused", async (context) => {
  const { client, publish, queries } = await startFeed(context);
  publish(1, ["a"]);
  const loading = client.dataset("items", { decode: () => Promise.reject(new Error("late")) });
  await waitUntil(() => queries.length === 2);
  assert.match(queries[1].get("reason"), /"a": `decode` must not be async/);
  await Promise.all([assert.rejects(loading, /closed/), client.close()]);
});

test("async listeners that fail or never finish harm nothing", async (context) => {
  const { client, publish, warnings } = await startFeed(context);
  publish(1, ["a"]);
  const items = await client.dataset("items");
  items.onChange(() => new Promise(() => {}));
  const remove = items.onChange(() => Promise.reject(new Error("late")));

  publish(2, ["b"]);
  await waitUntil(() => items.version === 2);
  remove();
  publish(3, ["c"]);
  await waitUntil(() => items.version === 3);
  assert.deepEqual(warnings, ["snapsync: items: a listener failed on version 2: late"]);
});

test("a listener can wait for the client to close", async (context) => {
  const { client, publish } = await startFeed(context);
  publish(1, ["a"]);
  const items = await client.dataset("items");
  publish(2, ["b"]);
  await new Promise((resolve) => items.onChange(async () => resolve(await client.close())));
  assert.deepEqual(items.get("b"), { key: "b" });
  await assert.rejects(client.dataset("items"), /closed/);
});

test("close does not wait for a validate that never finishes", async (context) => {
  const { client, publish } = await startFeed(context);
  const validate = context.mock.fn(() => new Promise(() => {}));
  publish(1, ["a"]);
  const loading = client.dataset("items", { validate });
  await waitUntil(() => validate.mock.callCount() === 1);
  await Promise.all([assert.rejects(loading, /closed/), client.close()]);
});

test("the event loop runs between the records of one chunk when decoding is slow", async (context) => {
  const { client, publish } = await startFeed(context);
  let hasLoopRun = false;
  function decode() {
    setImmediate(() => {
      hasLoopRun = true;
    });
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
    return hasLoopRun;
  }
  publish(1, ["a", "b"]);
  const items = await client.dataset("items", { decode });
  assert.deepEqual([items.get("a"), items.get("b")], [false, true]);
});

test("a process stays alive while a dataset loads, and not afterwards", async (context) => {
  const { url, publish, queries } = await startFeed(context);
  const script = `
    const client = new (require("snapsync").Client)({ nodes: ["${url}"] });
    client.dataset("items").then((items) => console.log(items.version));`;
  const running = promisify(execFile)(process.execPath, ["--eval", script], { timeout: 20_000 });
  await waitUntil(() => queries.length === 1);
  publish(7, ["a"]);
  assert.equal((await running).stdout, "7\n");
});

test("a table has its own type, and an undeclared one is an error", async (context) => {
  const { client, publish } = await startFeed(context);
  const cities = { name: "cities", decode: (text) => text.length };
  const provinces = { name: "provinces" };
  publish(1, ["cities", "cities:a:b", "provinces:1", "towns:1"]);
  const geo = await client.dataset("geo", { tables: [cities, provinces] });
  assert.deepEqual([...geo.table(cities)], [["a:b", 20]]);
  assert.deepEqual([...geo.table(provinces)], [["1", { key: "provinces:1" }]]);
  assert.throws(() => geo.table({ name: "towns" }), /not opened with the table "towns"/);
});

test("options that do not fit tables are refused", async (context) => {
  const { client } = await startFeed(context);
  const table = { name: "a" };
  await assert.rejects(client.dataset("geo", { tables: [{ name: "a:b" }] }), /"a:b" must/);
  await assert.rejects(client.dataset("geo", { tables: [table, table] }), /must be unique/);
  await assert.rejects(client.dataset("geo", { tables: [table], decode: String }), /each table/);
});

test("`ca` refuses a file's contents, and does not show them", () => {
  const pem = "-----BEGIN CERTIFICATE-----";
  const message = "`ca` must be the path of a PEM file, not its contents";
  for (const ca of [pem, Buffer.from(pem), [pem]]) {
    assert.throws(() => new Client({ nodes: ["https://127.0.0.1"], ca }), { message });
  }
});
