// Builds elements. Strings only ever become text nodes, and nothing is parsed as HTML.

import { query } from "./api.js";

const SHOWN_CHARACTERS = 20000;
let skew = 0;

/** `h("p.note", {title: "x"}, "text", child)`. Children that are null or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (rest[0]?.constructor === Object) Object.assign(node, rest.shift());
  return fill(node, rest);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** Shows a list, and keeps the nodes of unchanged items, with their focus and what was typed in them. */
export function sync(parent, items, build, signature = JSON.stringify) {
  const old = parent.shown ?? new Map();
  parent.shown = new Map();
  for (const item of items) {
    let key = signature(item);
    while (parent.shown.has(key)) key += "+";
    parent.shown.set(key, old.get(key) ?? build(item));
  }
  for (const [key, node] of old) if (!parent.shown.has(key)) node.remove();
  let next = parent.firstChild;
  for (const node of parent.shown.values()) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export const now = () => Date.now() / 1000 + skew;
export const setClock = (serverTime) => (skew = serverTime - Date.now() / 1000);
export const count = (number) => number.toLocaleString("en");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const badge = (status) => h(`span.badge.${status}`, status);
export const button = (label, onclick, kind = "plain") =>
  h(`button.${kind}`, { type: "button", onclick }, label);
export const runHash = (id) => `#/run${query({ id })}`;
export const runLink = (id) => h("a.id", { href: runHash(id) }, id);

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
  for (const node of document.querySelectorAll("time")) node.textContent = relative(node.at);
}, 1000);

export function json(value) {
  const text = JSON.stringify(value, null, 2);
  if (text.length <= SHOWN_CHARACTERS) return h("pre", text);
  const node = h(
    "pre",
    text.slice(0, SHOWN_CHARACTERS),
    "\n",
    button("Show the rest", () => fill(node, text)),
  );
  return node;
}

/** Text as it is, and short JSON on one line. */
export function brief(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  if (typeof value === "string" && text.length <= SHOWN_CHARACTERS) return h("span.text", text);
  return text.length <= 80 ? h("code", text) : json(value);
}

export const facts = (pairs) =>
  h(
    "dl",
    pairs.filter(([, value]) => value != null).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

export function failure({ kind, message, traceback }, open = false) {
  const trace = traceback ? h("details", { open }, h("summary", "Traceback"), h("pre", traceback)) : null;
  return h("div.failure", h("p", h("strong", kind), `: ${message}`), trace);
}

export const table = (heads, body) =>
  h(
    "div.card.scroll",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          heads.map((head) => h("th", head)),
        ),
      ),
      body,
    ),
  );

export const row = (...cells) =>
  h(
    "tr",
    cells.map((cell) => h("td", cell)),
  );

export function toast(text) {
  const node = fill(document.getElementById("toast"), text);
  clearTimeout(node.timer);
  node.timer = setTimeout(() => fill(node), 5000);
}

/** Resolves to whether the person agreed. */
export function confirm(question, consequence, label) {
  const choices = [
    button("Leave it", () => dialog.close()),
    button(label, () => dialog.close("yes"), "danger"),
  ];
  const dialog = h(
    "dialog",
    { ariaLabel: question },
    h("h2", question),
    h("p", consequence),
    h("div.bar", choices),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
