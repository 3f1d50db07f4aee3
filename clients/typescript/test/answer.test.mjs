import assert from "node:assert/strict";
import { test } from "node:test";
import { readAnswer } from "../build/src/answer.js";

const HEADER = '{"version":1,"records":2,"full":false,"cursor":"c","age_seconds":1.5,"new":[]}\n';
const RECORDS = [
  ["", '{"price":39.00}'],
  ['",\\"value":null}\\', '{"note":"😀\u2028"}'],
  ["deleted", undefined],
];
const LINES = RECORDS.map(
  ([key, text]) => `{"key":${JSON.stringify(key)},"value":${text ?? null}}\n`,
);
const ANSWER = Buffer.from(`${HEADER}${LINES.join("")}{"end":3}\n`);

async function read(bytes, chunkSize = bytes.length) {
  async function* chunks() {
    for (let start = 0; start < bytes.length; start += chunkSize) {
      yield bytes.subarray(start, start + chunkSize);
    }
  }
  const records = [];
  for await (const batch of (await readAnswer(chunks())).batches) {
    records.push(...batch.map(({ key, text }) => [key, text?.toString()]));
  }
  return records;
}

test("keys and texts are exact wherever the chunks end", async () => {
  for (let chunkSize = 1; chunkSize <= ANSWER.length; chunkSize++) {
    assert.deepEqual(await read(ANSWER, chunkSize), RECORDS);
  }
});

test("an answer is refused wherever it is cut", async () => {
  for (let length = 0; length < ANSWER.length; length++) {
    await assert.rejects(read(ANSWER.subarray(0, length)), /was cut/);
  }
});

test("a damaged answer is refused with its cause", async () => {
  for (const [text, cause] of [
    ["<html>\n", /not JSON/],
    ["null\n", /does not describe a version/],
    [`${HEADER}{"key":"a","value":}\n{"end":1}\n`, /damaged key line/],
    [`${HEADER}{"key":"a\n{"end":1}\n`, /damaged key line/],
    [`${HEADER}{"end":1}\n`, /does not count them/],
    [`${ANSWER}${LINES[0]}`, /after its last line/],
  ]) {
    await assert.rejects(read(Buffer.from(text)), cause);
  }
});
