// Shows users' values, and fetches large ones when they are asked for.

import { actionButton } from "./actions.js";
import { get, runPath } from "./api.js";
import { fill, h } from "./dom.js";
import { isObject } from "./json.js";
import { button, capital, facts } from "./parts.js";

const SHOWN_CHARACTERS = 20000;

function block(text) {
  if (text.length <= SHOWN_CHARACTERS) return h("pre", text);
  const rest = button("Show the rest", () => fill(node, text));
  const node = h("pre", { key: text, sealed: true }, text.slice(0, SHOWN_CHARACTERS), "\n", rest);
  return node;
}

export const json = (value) => block(JSON.stringify(value, null, 2));

/** Text as it is, and short JSON on one line. */
export function brief(value) {
  if (typeof value === "string")
    return value.length <= SHOWN_CHARACTERS ? h("span.text", value) : block(value);
  const text = JSON.stringify(value);
  return text.length <= 80 ? h("code", text) : json(value);
}

/** An object as a list of its fields. */
export function described(value) {
  if (!isObject(value) || !Object.keys(value).length) return h("div", brief(value));
  return facts(Object.entries(value).map(([name, part]) => [capital(name), brief(part)]));
}

/** A value of that run's, of which the server may have sent only the key. */
export function stored(runId, value, show = brief) {
  const key = value?.large_value;
  if (typeof key !== "string" || Object.keys(value).length > 1) return show(value);
  const load = async () => fill(node, show(await get(runPath(runId, ["values", key]))));
  const node = h("div", { key, sealed: true }, actionButton("Load this large value", load));
  return node;
}
