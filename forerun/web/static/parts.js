// The small parts that views are made of.

import { query } from "./api.js";
import { h, update } from "./dom.js";

let skew = 0;

export const now = () => Date.now() / 1000 + skew;
export const setClock = (serverTime) => (skew = serverTime - Date.now() / 1000);
export const count = (number) => number.toLocaleString("en");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const badge = (status, label = status) => h(`span.badge.${status}`, label);
export const button = (label, onclick, kind = "plain") =>
  h(`button.${kind}`, { type: "button", key: label, onclick }, label);
export const runHash = (id) => `#/run${query({ id })}`;
export const runsHash = (filter) => `#/runs${query(filter)}`;
export const runLink = (id) => h("a.id", { key: id, href: runHash(id) }, id);

export function heading(title) {
  document.title = `${title} · Forerun`;
  return h("h1", title);
}

export const section = (title, ...parts) => h("section", { key: title }, h("h2", title), parts);

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(seconds * 1000, 0).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${count(Math.floor(seconds / 86400))} days`;
}

function relative(at) {
  const ahead = at - now();
  if (Math.abs(ahead) < 1) return "just now";
  const length = duration(Math.round(Math.abs(ahead))).replace(".0", "");
  return ahead > 0 ? `in ${length}` : `${length} ago`;
}

export const when = (at) => h("time", { at, title: new Date(at * 1000).toLocaleString() }, relative(at));

setInterval(() => {
  for (const node of document.querySelectorAll("time")) update(node, relative(node.at));
}, 1000);

export const facts = (pairs) =>
  h(
    "dl",
    pairs
      .filter(([, value]) => value != null)
      .map(([key, value]) => [h("dt", { key }, key), h("dd", { key }, value)]),
  );

export function failure({ kind, message, traceback }, open = false) {
  const trace = traceback ? h("details", { open }, h("summary", "Traceback"), h("pre", traceback)) : null;
  return h("div.failure", h("p", h("strong", kind), `: ${message}`), trace);
}

/** Each row is a key and its cells. On a narrow screen the style sheet shows `title` in place of the heads. */
export function table(heads, rows, kind = "plain") {
  const cell = (content, column) => h("td", { title: heads[column] }, content);
  const head = h(
    "tr",
    heads.map((text) => h("th", text)),
  );
  const body = rows.map(([key, ...cells]) => h("tr", { key }, cells.map(cell)));
  return h("div.card", h(`table.${kind}`, h("thead", head), h("tbody", body)));
}

/** Each link is a label and an address, which is empty if there is no such page. */
export const pager = (...links) =>
  h(
    "div.bar.pager",
    links.map(([key, href]) => Boolean(href) && h("a.button", { key, href }, key)),
  );

export function runTable(runs) {
  const row = ({ id, workflow, status, detail, created_at }) => [
    id,
    runLink(id),
    workflow,
    badge(status),
    detail && h("span.clip", { title: detail }, detail),
    when(created_at),
  ];
  return table(["Run", "Workflow", "Status", "Detail", "Started"], runs.map(row), "runs");
}

/** Links to the runs of each status that `counts` has. */
export function statusLinks(counts, filter) {
  const link = ([status, number]) =>
    h(`a.badge.${status}`, { href: runsHash({ ...filter, status }) }, `${count(number)} ${status}`);
  return h(
    "div.bar.counts",
    Object.entries(counts)
      .filter(([, number]) => number)
      .map(link),
  );
}
