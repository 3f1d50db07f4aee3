// The status page. Every string from a node becomes a text node, never markup.

/** @typedef {{version: number, records: number, age_seconds: number, paused?: boolean, deleted?: boolean, held?: string | null, error?: string}} Dataset */
/** @typedef {{version: number | null, state: string, lag_seconds: number, error: string | null}} Position */
/** @typedef {{name: string, live: boolean, reported_seconds_ago: number, datasets: Record<string, Position>}} Member */
/** @typedef {{name: string, ready: boolean, served: Record<string, Dataset>, overview: {datasets: Record<string, Dataset>, nodes: Member[]} | null, error: string | null}} Status */
/** @typedef {{version: number, time: string, reason: string, added: number, changed: number, removed: number}} Version */
/** @typedef {"good" | "note" | "warn" | "bad"} Tone */

const REFRESH_MS = 2000;
const BARS = 40;
const KINDS = /** @type {const} */ ([["added", "good"], ["changed", "note"], ["removed", "bad"]]);
// The node may be mounted under a prefix.
const BASE = location.pathname.replace(/\/?$/, "/");

/** The dataset that the three smaller cards show. */
let chosen = "";

/** @param {string} id */
const part = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Leaves equal content alone, so that a selection survives. @param {string} id @param {Node[]} children */
function show(id, ...children) {
  const shown = [...part(id).childNodes];
  const isSame = shown.length === children.length && shown.every((node, index) => node.isEqualNode(children[index]));
  if (!isSame) part(id).replaceChildren(...children);
}

/** @param {Tone} tone @param {string} text */
const pill = (tone, text) => make("span", `pill ${tone}`, text);

/** @param {Tone} tone @param {string} title @param {string} text @param {string[]} commands */
const banner = (tone, title, text, ...commands) =>
  make("div", `alert ${tone}`, make("strong", "", title), ` ${text}`, make("div", "", ...commands.map((command) => make("code", "", command))));

/** @param {string[]} header @param {(Node | string)[][]} rows @param {string} otherwise */
function table(header, rows, otherwise) {
  /** @param {string} tag @param {(Node | string)[]} cells */
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  return rows.length ? make("table", "", row("th", header), ...rows.map((cells) => row("td", cells))) : make("p", "faint", otherwise);
}

/** @param {number} seconds */
function span(seconds) {
  const [size, unit] = /** @type {const} */ ([[86400, "d"], [3600, "h"], [60, "min"]]).find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/** @param {string} path @param {RequestInit} [options] */
function request(path, options) {
  const token = sessionStorage.getItem("token");
  return fetch(BASE + path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
}

/** @param {Dataset} dataset */
function state({ deleted, paused, held, error }) {
  if (deleted) return pill("bad", "deleted");
  if (paused) return pill("warn", "paused");
  if (held) return pill("warn", "held");
  return error ? pill("bad", "stuck") : pill("good", "ok");
}

/** @param {Status} status @param {Record<string, Dataset>} datasets */
function alerts(status, datasets) {
  const found = status.error ? [banner("bad", `${status.error}.`, "This node goes on serving what it holds. Nodes and history cannot be shown.")] : [];
  for (const [name, { deleted, paused, held, error }] of Object.entries(datasets)) {
    if (paused && !deleted) found.push(banner("warn", `${name} is paused.`, "Its collections are turned away.", `snapsync resume ${name}`));
    if (held) found.push(banner("warn", `${name} is held,`, `because ${held}.`, `snapsync diff ${name} --held`, `snapsync approve ${name}`));
    if (error) found.push(banner("bad", `This node cannot update ${name}:`, error));
  }
  return found;
}

/** @param {Record<string, Dataset>} datasets */
function datasetTable(datasets) {
  const rows = Object.entries(datasets).map(([name, dataset]) => {
    const link = make("a", "", name);
    link.setAttribute("href", `#${new URLSearchParams({ dataset: name })}`);
    if (name === chosen) link.setAttribute("aria-current", "true");
    return [link, String(dataset.version), dataset.records.toLocaleString("en"), span(dataset.age_seconds), state(dataset)];
  });
  return table(["Name", "Version", "Records", "Age", "State"], rows, "Nothing has been published yet.");
}

/** @param {Member[] | undefined} nodes */
function fleetTable(nodes) {
  const rows = (nodes ?? []).filter((node) => Object.hasOwn(node.datasets, chosen)).map((node) => {
    const { version, state, lag_seconds, error } = node.datasets[chosen];
    const tone = error ? "bad" : state === "current" ? "good" : "warn";
    const standing = node.live ? pill(tone, error ?? state) : pill("bad", `silent for ${span(node.reported_seconds_ago)}`);
    return [node.name, String(version ?? "none"), span(lag_seconds), standing];
  });
  return table(["Name", "Version", "Lag", "State"], rows, nodes ? "No node follows it." : "This needs Redis.");
}

/** The scale is logarithmic, or one full publish would flatten every delta. @param {Version[]} versions */
function chart(versions) {
  const recent = versions.slice(0, BARS).reverse();
  const sizes = recent.map(({ added, changed, removed }) => added + changed + removed);
  const bars = recent.map((version, index) => {
    const bar = make("div", "bar", ...KINDS.map(([kind, tone]) => {
      const piece = make("span", tone);
      piece.style.flexGrow = String(version[kind]);
      return piece;
    }));
    bar.style.height = `${(100 * Math.log1p(sizes[index])) / Math.log1p(Math.max(1, ...sizes))}%`;
    bar.title = `Version ${version.version}: ${KINDS.map(([kind]) => `${version[kind]} ${kind}`).join(", ")}`;
    return bar;
  });
  const legend = [...KINDS.map(([kind, tone]) => pill(tone, kind)), make("small", "", "records per version, on a log scale")];
  return recent.length ? [make("div", "bars", ...bars), make("div", "legend", ...legend)] : [];
}

async function showHistory() {
  const response = chosen ? await request(`v1/datasets/${chosen}/history`) : null;
  /** @type {{versions?: Version[], error?: {message: string}}} */
  const { versions = [], error } = (await response?.json()) ?? {};
  const rows = versions.map(({ version, time, reason, added, changed, removed }) =>
    [String(version), time.replace("T", " ").replace("Z", ""), reason.replace("_", " "), `+${added} ~${changed} −${removed}`]);
  show("chart", ...chart(versions));
  show("history", table(["Version", "Time (UTC)", "Reason", "Changes"], rows, error?.message ?? "There are no versions."));
}

/** Lays JSON out without parsing it, which would round its numbers. @param {string} json */
function indented(json) {
  let depth = 0;
  const line = () => `\n${"  ".repeat(depth)}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\}|\[\]|[{}[\],:]/g, (token) => {
    if (token.length > 1) return token;
    depth += Number("{[".includes(token)) - Number("}]".includes(token));
    if (token === ":") return ": ";
    return "}]".includes(token) ? line() + token : token + line();
  });
}

/** By `lookup`, because a browser would resolve the key `..` as a path. @param {string | null} key */
async function showRecord(key) {
  if (key === null) return part("record").replaceChildren();
  const response = await request(`v1/datasets/${chosen}/lookup`, { method: "POST", body: JSON.stringify({ keys: [key] }) });
  const text = await response.text();
  const record = text.replace(/^\{"version":\d+,"records":\{"(?:[^"\\]|\\.)*":/, "").slice(0, -2);
  const found = record === "null" ? "No record has this key." : indented(record);
  part("key").value = key;
  part("record").textContent = response.ok ? found : JSON.parse(text).error.message;
}

/** @param {boolean} withRecord */
async function refresh(withRecord) {
  try {
    const response = await request("v1/status");
    part("login").hidden = response.status !== 401;
    part("main").hidden = response.status === 401;
    if (response.status === 401) return;
    /** @type {Status} */
    const status = await response.json();
    const heads = status.overview?.datasets ?? {};
    const names = [...new Set([...Object.keys(status.served), ...Object.keys(heads)])].sort();
    const datasets = Object.fromEntries(names.map((name) => [name, { ...status.served[name], ...heads[name] }]));
    const place = new URLSearchParams(location.hash.slice(1));
    chosen = names.find((name) => name === place.get("dataset")) ?? names[0] ?? "";

    part("name").textContent = status.name;
    for (const label of document.querySelectorAll(".chosen")) label.textContent = chosen;
    show("health", status.ready ? pill("good", "ready") : pill("bad", "not ready"), status.error ? pill("bad", "Redis is down") : pill("good", "Redis is up"));
    show("alerts", ...alerts(status, datasets));
    show("datasets", datasetTable(datasets));
    show("fleet", fleetTable(status.overview?.nodes));
    await Promise.all([showHistory(), withRecord && showRecord(place.get("key"))]);
  } catch {
    show("alerts", banner("bad", "This node does not answer.", "What you see may be out of date."));
  }
}

part("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", part("token").value.trim());
  part("token").value = "";
  refresh(true);
});
part("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  history.replaceState(null, "", `#${new URLSearchParams({ dataset: chosen, key: part("key").value })}`);
  refresh(true);
});
addEventListener("hashchange", () => refresh(true));
setInterval(() => document.hidden || refresh(false), REFRESH_MS);
refresh(true);
