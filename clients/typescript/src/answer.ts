/** The format of the change feed's answers, which is also that of the cache file. */

const LINE_FEED = 0x0a;
const QUOTE = 0x22;
const BACKSLASH = 0x5c;
const CLOSING_BRACE = 0x7d;
const BEFORE_KEY = '{"key":';
const BEFORE_VALUE = ',"value":';

/** The first line of an answer. */
export interface Header {
  readonly version: number;
  readonly records: number;
  readonly full: boolean;
  readonly cursor: string;
  readonly ageMs: number;
}

export interface KeyLine {
  readonly key: string;
  /** The record's JSON text, or `undefined` for a delete. */
  readonly text: Buffer | undefined;
  /** The whole line, with its line feed. */
  readonly bytes: Buffer;
}

export interface Answer {
  readonly header: Header;
  /**
   * The key lines, in batches, because an `await` for each line is slow. The iteration throws if
   * the answer is cut or damaged.
   */
  readonly batches: AsyncIterable<KeyLine[]>;
}

/** Reads the first line. The rest is read while the caller iterates. */
export async function readAnswer(chunks: AsyncIterable<Buffer>): Promise<Answer> {
  const lineBatches = splitLines(chunks);
  const firstBatch = await lineBatches.next();
  const [firstLine, ...otherLines] = firstBatch.done ? [] : firstBatch.value;
  if (!firstLine) {
    throw new Error("the answer was cut in its first line");
  }
  async function* rest(): AsyncGenerator<Buffer[]> {
    yield otherLines;
    yield* lineBatches;
  }
  return { header: parseHeader(firstLine), batches: parseKeyLines(rest()) };
}

export function formatHeader({ version, records, full, cursor, ageMs }: Header): string {
  return `${JSON.stringify({ version, records, full, cursor, age_seconds: Math.round(ageMs) / 1000 })}\n`;
}

export function formatEnd(keyLineCount: number): string {
  return `{"end":${keyLineCount}}\n`;
}

/** Yields the lines that each chunk completes. A last line without a line feed is dropped. */
async function* splitLines(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer[]> {
  let unfinished: Buffer[] = [];
  for await (const chunk of chunks) {
    const lines: Buffer[] = [];
    let start = 0;
    for (let end = chunk.indexOf(LINE_FEED); end >= 0; end = chunk.indexOf(LINE_FEED, start)) {
      const piece = chunk.subarray(start, end + 1);
      if (unfinished.length === 0) {
        lines.push(piece);
      } else {
        lines.push(Buffer.concat([...unfinished, piece]));
        unfinished = [];
      }
      start = end + 1;
    }
    if (start < chunk.length) {
      unfinished.push(chunk.subarray(start));
    }
    if (lines.length > 0) {
      yield lines;
    }
  }
}

async function* parseKeyLines(lineBatches: AsyncIterable<Buffer[]>): AsyncGenerator<KeyLine[]> {
  let count = 0;
  let hasEnded = false;
  for await (const lines of lineBatches) {
    const batch: KeyLine[] = [];
    for (const line of lines) {
      if (hasEnded) {
        throw new Error("the answer goes on after its last line");
      }
      if (hasAt(line, 0, BEFORE_KEY)) {
        batch.push(parseKeyLine(line));
        count++;
      } else if (parseObject(line).end === count) {
        hasEnded = true;
      } else {
        throw new Error(`line ${count + 2} of the answer is no key line, and does not count them`);
      }
    }
    yield batch;
  }
  if (!hasEnded) {
    throw new Error(`the answer was cut after ${count} key lines`);
  }
}

function parseHeader(line: Buffer): Header {
  const { version, records, full, cursor, age_seconds: ageSeconds } = parseObject(line);
  if (
    typeof version !== "number" ||
    typeof records !== "number" ||
    typeof full !== "boolean" ||
    typeof cursor !== "string" ||
    typeof ageSeconds !== "number"
  ) {
    throw new Error("the answer's first line does not describe a version");
  }
  return { version, records, full, cursor, ageMs: ageSeconds * 1000 };
}

/** Takes `{"key":KEY,"value":VALUE}` apart, and leaves the value unparsed. */
function parseKeyLine(bytes: Buffer): KeyLine {
  const keyStart = BEFORE_KEY.length;
  const keyEnd = endOfString(bytes, keyStart);
  const textStart = keyEnd + BEFORE_VALUE.length;
  const textEnd = bytes.length - "}\n".length;
  if (
    bytes[keyStart] !== QUOTE ||
    !hasAt(bytes, keyEnd, BEFORE_VALUE) ||
    bytes[textEnd] !== CLOSING_BRACE ||
    textStart >= textEnd
  ) {
    throw new Error("the answer has a damaged key line");
  }
  const key: string = JSON.parse(bytes.toString("utf8", keyStart, keyEnd));
  const isDelete = hasAt(bytes, textStart, "null}\n");
  return { key, text: isDelete ? undefined : bytes.subarray(textStart, textEnd), bytes };
}

/** Returns the position after the JSON string whose opening quote is at `start`. */
function endOfString(bytes: Buffer, start: number): number {
  let position = start + 1;
  while (position < bytes.length && bytes[position] !== QUOTE) {
    position += bytes[position] === BACKSLASH ? 2 : 1;
  }
  return position + 1;
}

function hasAt(bytes: Buffer, position: number, ascii: string): boolean {
  for (let index = 0; index < ascii.length; index++) {
    if (bytes[position + index] !== ascii.charCodeAt(index)) {
      return false;
    }
  }
  return true;
}

function parseObject(line: Buffer): Record<string, unknown> {
  try {
    return JSON.parse(line.toString()) ?? {};
  } catch {
    throw new Error("the answer has a line that is not JSON");
  }
}
