// The status page. Every string from the server is inserted as text, never as markup.

/** @typedef {{version: number, records: number, age_seconds: number, paused?: boolean, deleted?: boolean, held?: string | null, lost_version?: number | null, collection_error?: string | null, error?: string, rollout?: {stage: string, version: number} | null, rollout_state?: {text: string, needs_attention: boolean}, aborted?: {version: number, message: string} | null}} Dataset */
/** @typedef {{version: number | null, state: string, lag_seconds: number, error: string | null, cache_error?: string | null}} NodeProgress */
/** @typedef {{name: string, via?: string, live: boolean, reported_seconds_ago: number, datasets: Record<string, NodeProgress>}} NodeView */
/** @typedef {{name: string, datasets: Record<string, NodeProgress>}} ClientView */
/** @typedef {{name: string, ready: boolean, connected: boolean, served: Record<string, Dataset>, overview: {datasets: Record<string, Dataset>, nodes: NodeView[], clients: ClientView[]} | null, error: string | null}} Status */
/** @typedef {{version: number, time: string, reason: string, by?: string | null, why?: string | null, rules_changed?: boolean, added: number, changed: number, removed: number}} Version */
/** @typedef {"good" | "note" | "warn" | "bad"} Tone */

const REFRESH_INTERVAL_MS = 2000;
const MAX_CHART_BARS = 40;
const CHANGE_KINDS = /** @type {const} */ ([["added", "good"], ["changed", "note"], ["removed", "bad"]]);
// The node may be mounted under a prefix.
const BASE_PATH = location.pathname.replace(/\/?$/, "/");

/** The dataset that the cards for nodes, clients, history and lookup show. */
let selectedDataset = "";

/** @param {string} id */
const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/**
 * Replaces an element's children only if they differ, so that selected text stays selected.
 * @param {string} id @param {Node[]} children
 */
function render(id, ...children) {
  const shown = [...byId(id).childNodes];
  const isSame = shown.length === children.length && shown.every((node, index) => node.isEqualNode(children[index]));
  if (!isSame) byId(id).replaceChildren(...children);
}

/** @param {Tone} tone @param {string} text */
const pill = (tone, text) => createElement("span", `pill ${tone}`, text);

/** @param {Tone} tone @param {string} title @param {string} text @param {string[]} commands */
const banner = (tone, title, text, ...commands) =>
  createElement("div", `alert ${tone}`, createElement("strong", "", title), ` ${text}`, createElement("div", "", ...commands.map((command) => createElement("code", "", command))));

/** @param {string[]} header @param {(Node | string)[][]} rows @param {string} emptyText */
function table(header, rows, emptyText) {
  /** @param {string} tag @param {(Node | string)[]} cells */
  const row = (tag, cells) => createElement("tr", "", ...cells.map((cell) => createElement(tag, "", cell)));
  return rows.length ? createElement("table", "", row("th", header), ...rows.map((cells) => row("td", cells))) : createElement("p", "muted", emptyText);
}

/** @param {number} seconds */
function formatDuration(seconds) {
  const [size, unit] = /** @type {const} */ ([[86400, "d"], [3600, "h"], [60, "min"]]).find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/** @param {string} path @param {RequestInit} [options] */
function request(path, options) {
  const token = sessionStorage.getItem("token");
  return fetch(BASE_PATH + path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
}

/** @param {Dataset} dataset */
function statePill({ lost_version, deleted, paused, held, collection_error, error, rollout, aborted }) {
  if (lost_version) return pill("bad", "Redis is behind");
  if (deleted) return pill("bad", "deleted");
  if (paused) return pill("warn", "paused");
  if (collection_error) return pill("bad", "failing");
  if (aborted) return pill("bad", "aborted");
  if (held) return pill("warn", "held");
  if (rollout && !error) return pill("note", `staged on ${rollout.stage}`);
  return error ? pill("bad", "stuck") : pill("good", "ok");
}

/** @param {Status} status @param {Record<string, Dataset>} datasets */
function alertBanners(status, datasets) {
  const banners = status.error ? [banner("bad", `${status.error}.`, "This node goes on serving what it holds. Nodes and history cannot be shown.")] : [];
  for (const [name, { deleted, paused, held, collection_error, error, rollout, rollout_state, aborted }] of Object.entries(datasets)) {
    if (paused && !deleted) banners.push(banner("warn", `${name} is paused.`, "Its collections are turned away.", `snapsync resume ${name}`));
    if (rollout && rollout_state) {
      const title = `Version ${rollout.version} of ${name} is staged on ${rollout.stage}.`;
      const tone = rollout_state.needs_attention ? "bad" : "note";
      banners.push(banner(tone, title, `The rollout ${rollout_state.text}.`, `snapsync promote ${name}`, `snapsync rollback ${name}`));
    }
    if (aborted) banners.push(banner("bad", `The rollout of version ${aborted.version} of ${name} was aborted,`, `because ${aborted.message}.`));
    if (held) banners.push(banner("warn", `${name} is held,`, `because ${held}.`, `snapsync diff ${name} --held`, `snapsync approve ${name}`));
    if (collection_error && !deleted) banners.push(banner("bad", `The collections of ${name} are failing:`, collection_error));
    if (error) banners.push(banner("bad", `This node cannot update ${name}:`, error));
  }
  for (const client of status.overview?.clients ?? []) {
    for (const [name, { state, error }] of Object.entries(client.datasets)) {
      if (state === "rejected") banners.push(banner("bad", `On ${name}, the client ${client.name} has`, `${error}`));
    }
  }
  return banners;
}

/** @param {Record<string, Dataset>} datasets */
function datasetTable(datasets) {
  const rows = Object.entries(datasets).map(([name, dataset]) => {
    const link = createElement("a", "", name);
    link.setAttribute("href", `#${new URLSearchParams({ dataset: name })}`);
    if (name === selectedDataset) link.setAttribute("aria-current", "true");
    return [link, String(dataset.version), dataset.records.toLocaleString("en"), formatDuration(dataset.age_seconds), statePill(dataset)];
  });
  return table(["Name", "Version", "Records", "Age", "State"], rows, "Nothing has been published yet.");
}

/** @param {NodeView[] | undefined} nodes */
function nodeTable(nodes) {
  const rows = (nodes ?? []).filter((node) => Object.hasOwn(node.datasets, selectedDataset)).map((node) => {
    const { version, state, lag_seconds, error, cache_error } = node.datasets[selectedDataset];
    const tone = error ? "bad" : state === "staged" ? "note" : state === "current" && !cache_error ? "good" : "warn";
    const progressPill = node.live ? pill(tone, error ?? cache_error ?? state) : pill("bad", `silent for ${formatDuration(node.reported_seconds_ago)}`);
    return [node.via ? `${node.name} (via ${node.via})` : node.name, String(version ?? "none"), formatDuration(lag_seconds), progressPill];
  });
  return table(["Name", "Version", "Lag", "State"], rows, nodes ? "No node follows it." : "This needs Redis.");
}

/** @param {ClientView[] | undefined} clients */
function clientTable(clients) {
  const rows = (clients ?? []).filter((client) => Object.hasOwn(client.datasets, selectedDataset)).map((client) => {
    const { version, state, lag_seconds, error } = client.datasets[selectedDataset];
    const tone = error || state === "silent" ? "bad" : state === "staged" ? "note" : state === "current" ? "good" : "warn";
    return [client.name, String(version ?? "none"), formatDuration(lag_seconds), pill(tone, state)];
  });
  return table(["Name", "Version", "Lag", "State"], rows, clients ? "No named client follows it." : "This needs Redis.");
}

/**
 * Draws one bar for each version. The scale is logarithmic, because one full publish would
 * otherwise make the bars of all deltas too small to see.
 * @param {Version[]} versions
 */
function chart(versions) {
  const recent = versions.slice(0, MAX_CHART_BARS).reverse();
  const sizes = recent.map(({ added, changed, removed }) => added + changed + removed);
  const bars = recent.map((version, index) => {
    const bar = createElement("div", "bar", ...CHANGE_KINDS.map(([kind, tone]) => {
      const segment = createElement("span", tone);
      segment.style.flexGrow = String(version[kind]);
      return segment;
    }));
    bar.style.height = `${(100 * Math.log1p(sizes[index])) / Math.log1p(Math.max(1, ...sizes))}%`;
    bar.title = `Version ${version.version}: ${CHANGE_KINDS.map(([kind]) => `${version[kind]} ${kind}`).join(", ")}`;
    return bar;
  });
  const legend = [...CHANGE_KINDS.map(([kind, tone]) => pill(tone, kind)), createElement("small", "", "records per version, on a log scale")];
  return recent.length ? [createElement("div", "bars", ...bars), createElement("div", "legend", ...legend)] : [];
}

async function showHistory() {
  const response = selectedDataset ? await request(`v1/datasets/${selectedDataset}/history`) : null;
  /** @type {{versions?: Version[], error?: {message: string}}} */
  const { versions = [], error } = (await response?.json()) ?? {};
  const rows = versions.map(({ version, time, reason, by, why, rules_changed, added, changed, removed }) =>
    [String(version), time.replace("T", " ").replace("Z", ""), reason.replace("_", " ") + (rules_changed ? ", new rules" : ""), `+${added} ~${changed} −${removed}`, by ?? "", why ?? ""]);
  render("chart", ...chart(versions));
  render("history", table(["Version", "Time (UTC)", "Reason", "Changes", "By", "Why"], rows, error?.message ?? "There are no versions."));
}

/**
 * Indents JSON without parsing it, because parsing would round its numbers.
 * @param {string} json
 */
function indentJson(json) {
  let depth = 0;
  const newline = () => `\n${"  ".repeat(depth)}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\}|\[\]|[{}[\],:]/g, (token) => {
    if (token.length > 1) return token;
    depth += Number("{[".includes(token)) - Number("}]".includes(token));
    if (token === ":") return ": ";
    return "}]".includes(token) ? newline() + token : token + newline();
  });
}

/**
 * Shows one record. It uses the `lookup` route, because a browser would resolve the key `..` if
 * it were part of the URL's path.
 * @param {string | null} key
 */
async function showRecord(key) {
  if (key === null) return byId("record").replaceChildren();
  const response = await request(`v1/datasets/${selectedDataset}/lookup`, { method: "POST", body: JSON.stringify({ keys: [key] }) });
  const text = await response.text();
  const record = text.replace(/^\{"version":\d+,"records":\{"(?:[^"\\]|\\.)*":/, "").slice(0, -2);
  const recordText = record === "null" ? "No record has this key." : indentJson(record);
  byId("key").value = key;
  byId("record").textContent = response.ok ? recordText : JSON.parse(text).error.message;
}

/** @param {boolean} withRecord */
async function refresh(withRecord) {
  try {
    const response = await request("v1/status");
    const needsToken = response.status === 401 || response.status === 403;
    byId("login").hidden = !needsToken;
    byId("main").hidden = needsToken;
    if (needsToken) return;
    /** @type {Status} */
    const status = await response.json();
    const heads = status.overview?.datasets ?? {};
    const names = [...new Set([...Object.keys(status.served), ...Object.keys(heads)])].sort();
    const datasets = Object.fromEntries(names.map((name) => [name, { ...status.served[name], ...heads[name] }]));
    const hashParams = new URLSearchParams(location.hash.slice(1));
    selectedDataset = names.find((name) => name === hashParams.get("dataset")) ?? names[0] ?? "";

    byId("name").textContent = status.name;
    for (const label of document.querySelectorAll(".selected-dataset")) label.textContent = selectedDataset;
    render("health", status.ready ? pill("good", "ready") : pill("bad", "not ready"), status.connected ? pill("good", "Redis is up") : pill("bad", "Redis is down"));
    render("alerts", ...alertBanners(status, datasets));
    render("datasets", datasetTable(datasets));
    render("nodes", nodeTable(status.overview?.nodes));
    render("clients", clientTable(status.overview?.clients));
    await Promise.all([showHistory(), withRecord && showRecord(hashParams.get("key"))]);
  } catch {
    render("alerts", banner("bad", "This node does not answer.", "What you see may be out of date."));
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").value = "";
  refresh(true);
});
byId("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  history.replaceState(null, "", `#${new URLSearchParams({ dataset: selectedDataset, key: byId("key").value })}`);
  refresh(true);
});
addEventListener("hashchange", () => refresh(true));
setInterval(() => document.hidden || refresh(false), REFRESH_INTERVAL_MS);
refresh(true);
