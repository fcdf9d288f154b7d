// A form for one value, as fields or as JSON. What is typed is kept as a draft, for as long as the tab is open.

import { isRepeat } from "./actions.js";
import { freshKey } from "./api.js";
import { fill, h } from "./dom.js";
import { formFor } from "./fields.js";
import { parseTyped } from "./json.js";
import { button } from "./parts.js";
import { quoteDecimals } from "./schema.js";
import { json } from "./values.js";

const REST_MS = 1000;

/**
 * `submit(body, key)` stores the value, and resolves to whether the form is done with it. The key stays the same
 * until then, so that a second try after a lost reply stores nothing more.
 */
export function editor({ name, schema, label, submit }) {
  // It has `text`, `isRaw` if that is from the JSON box, and the `body` and `key` of what was `sent`.
  let draft = JSON.parse(sessionStorage.getItem(name)) ?? {};
  let fields;
  let restsUntil = 0;
  const [holder, refusal, progress] = [h("div"), h("div.fault", { role: "alert" }), h("span.quiet")];
  const raw = h("textarea", { rows: 6, spellcheck: false, ariaLabel: "JSON" });
  const rawPart = h("div.stack", raw, h("details", h("summary", "Schema"), json(schema)));
  const toggle = button("", () => attempt(switchView));
  // A handler that returns false keeps the click from submitting the form.
  const send = h("button.primary", { onclick: (event) => !isRepeat(event) }, label);
  const controls = h("fieldset.bare", holder, refusal, h("div.bar", send, toggle, progress));
  const node = h("form", { noValidate: true, onsubmit, oninput: noteEdit, onclick: noteClick }, controls);
  const typed = (places = new Map()) =>
    draft.isRaw ? raw.value : (JSON.stringify(fields.read("$", places), null, 2) ?? "");

  function draw() {
    const { text = "", isRaw } = draft;
    if (isRaw) raw.value = text;
    else fields = formFor(schema, text.trim() ? parseTyped(text) : undefined);
    fill(holder, isRaw ? rawPart : fields.node);
    toggle.textContent = isRaw ? "Back to the form" : "Edit as JSON";
  }

  function keep(changes) {
    Object.assign(draft, changes);
    try {
      if (!JSON.stringify(schema).includes('"writeOnly":true'))
        sessionStorage.setItem(name, JSON.stringify(draft));
    } catch {
      sessionStorage.removeItem(name); // It is past the browser's quota, and an older draft would mislead.
    }
  }

  function noteEdit() {
    restsUntil = 0;
    keep({ text: typed() });
  }

  /** Adding and removing an item are edits that fire no input event. */
  function noteClick({ target }) {
    if (target.matches("button") && ![send, toggle].includes(target)) setTimeout(noteEdit);
  }

  function clear() {
    const hadFocus = holder.contains(document.activeElement);
    sessionStorage.removeItem(name);
    draft = { isRaw: draft.isRaw };
    draw();
    if (hadFocus) holder.querySelector("input, select, textarea")?.focus();
  }

  /** The text and its value. It throws if some of it doesn't parse. */
  function read() {
    const places = new Map();
    const text = typed(places);
    const faults = [...places]
      .filter(([, { fault }]) => fault)
      .map(([path, { fault }]) => ({ path, message: fault }));
    if (faults.length)
      throw Object.assign(new Error(), { faults, heading: "Correct the marked fields first." });
    try {
      return [text, text.trim() ? parseTyped(text) : undefined];
    } catch (error) {
      throw new Error(`This is not JSON: ${error.message}`);
    }
  }

  function switchView() {
    keep({ text: read()[0], isRaw: !draft.isRaw });
    draw();
  }

  async function store() {
    const [text, value] = read();
    if (value === undefined) throw new Error("Give a value first.");
    // The text goes as it was typed if it can, so that the server sees a repeated key and refuses it.
    const quoted = JSON.stringify(quoteDecimals(schema, value));
    const body = quoted === JSON.stringify(value) ? text : quoted;
    keep({ text, sent: draft.sent?.body === body ? draft.sent : { body, key: freshKey() } });
    if (!(await whileLocked(() => submit(body, draft.sent.key)))) return;
    clear();
    restsUntil = performance.now() + REST_MS; // A second press of Enter would send the emptied form.
  }

  async function whileLocked(work) {
    const focused = document.activeElement;
    controls.disabled = true;
    fill(progress, "Saving…");
    try {
      return await work();
    } finally {
      controls.disabled = false;
      fill(progress);
      if (node.contains(focused) && document.activeElement === document.body) focused.focus();
    }
  }

  function onsubmit(event) {
    event.preventDefault();
    if (!controls.disabled && performance.now() > restsUntil) attempt(store);
  }

  async function attempt(work) {
    clearFaults();
    try {
      await work();
    } catch (error) {
      refuse(error);
    }
  }

  function clearFaults() {
    for (const fault of node.querySelectorAll(".fault")) fill(fault);
    for (const input of node.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
  }

  function refuse({ message, faults = [], heading = "Refused. The run has not taken it." }) {
    const places = new Map();
    typed(places);
    clearFaults();
    refusal.append(h("p", faults.length ? heading : message));
    for (const { path, message } of withMissingFields(faults, places)) {
      const place = places.get(path);
      (place?.node ?? refusal).append(h("span", h("code", path), ` ${message}`));
      if (place?.input) place.input.ariaInvalid = "true";
    }
  }

  draw();
  return {
    node,
    clear,
    refuse,
    isSaving: () => controls.disabled,
    /** The value that was typed or last sent, as JSON text. It is empty if there is none. */
    draft: () => draft.text ?? "",
    sent: () => draft.sent?.body,
  };
}

/**
 * A plain schema reports a missing field at its object's path, but it belongs beside its own input. So the form's
 * own list of missing fields replaces as many of the server's faults there.
 */
function withMissingFields(faults, places) {
  const left = [...faults];
  for (const [path, { missing, parent, fault }] of places) {
    if (!missing || fault) continue;
    let at = left.findIndex((each) => each.path === path);
    if (at < 0) at = left.findIndex((each) => each.path === parent);
    if (at >= 0) left[at] = { path, message: "is required" };
  }
  return left;
}
