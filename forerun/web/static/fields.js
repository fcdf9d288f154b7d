// Turns a JSON Schema into inputs, filled with a value. The server judges what is typed, and not this file.
//
// A field has `node`, and `read(path, places)`, which gives its value (undefined to leave it out). It notes in
// `places`, under that path, the `node` where a refusal belongs, whether a required value is `missing`, and the
// `fault` of text that is no value at all. A value that its input can't hold gets a JSON box, so nothing is lost.

import { fill, h } from "./dom.js";
import { areEqual, isNumber, isObject, parseTyped } from "./json.js";
import { button, capital } from "./parts.js";
import { simplify, wording } from "./schema.js";

const MOST_FIELDS = 300;
const DEEPEST = 12;
const EXAMPLES = { "date-time": "2030-12-31T09:00:00Z", time: "09:00:00", duration: "PT1H30M" };
const YES_OR_NO = [
  [true, "Yes"],
  [false, "No"],
];
// Text that doesn't parse is read as an object with this key, so that a draft can keep it.
const UNPARSED = "\0unparsed";
let serial = 0;

export const formFor = (schema, value) =>
  field(schema, value, { name: "Value", required: true }, afresh({ root: schema, depth: 0 }));

/** As the server spells it. */
const pathTo = (path, name) =>
  /^[a-zA-Z]\w*$/.test(name) ? `${path}.${name}` : `${path}['${name.replace(/['\\]/g, "\\$&")}']`;

const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);
const isUnparsed = (value) => own(value, UNPARSED) !== undefined;
const deeper = (form) => ({ ...form, depth: form.depth + 1 });
const afresh = (form) => ({ ...form, room: { fields: MOST_FIELDS } });

function field(given, value, { name, required }, form) {
  const schema = simplify(given, form.root);
  const optional = !required || Boolean(schema.nullable);
  const blank = schema.nullable && (required || value === null) ? null : undefined;
  if (value === blank) value = undefined;
  const roomy = --form.room.fields > 0 && form.depth < DEEPEST;
  const group = roomy && groupFor(schema, value);
  const control = group
    ? (optional ? later : group)(schema, value, form)
    : single(schema, value, optional || form.depth === 0);
  const isWhole = form.depth === 0 && group === object;
  const title = isWhole ? null : wording(schema.title ?? capital(name.replaceAll("_", " ")));
  const fault = h("p.fault", { id: `fault-${++serial}` });
  const caption = [title, optional && h("span.quiet", " optional")];
  const help = typeof schema.description === "string" && h("small.quiet", schema.description);
  if (!group) control.node.setAttribute("aria-describedby", fault.id);
  const node = group
    ? h(title ? "fieldset" : "div.stack", title && h("legend", caption), help, control.node, fault)
    : h("div", h("label.field", h("span", caption), control.node), help, fault);
  function read(path, places, parent) {
    const place = { node: fault, input: group ? null : control.node, parent };
    places.set(path, place);
    const found = control.read(path, places);
    place.missing = found === undefined && !optional && parent !== undefined;
    return found === undefined ? blank : found;
  }
  return { node, read };
}

function groupFor(schema, value) {
  if (schema.choices || isUnparsed(value)) return null;
  if (isObject(schema.properties)) return value === undefined || isObject(value) ? object : null;
  const isList = schema.type === "array" && isObject(schema.items) && !schema.prefixItems;
  return isList && (value === undefined || Array.isArray(value)) ? array : null;
}

/** An optional group is built only when asked for, which also ends a recursive schema. */
function later(schema, value, form) {
  let inner = null;
  const holder = h("div");
  const box = h("input", { type: "checkbox", checked: value !== undefined, oninput: show });
  function show() {
    if (box.checked) inner ??= groupFor(schema, value)(schema, value, afresh(form));
    fill(holder, box.checked && inner.node);
  }
  show();
  return {
    node: h("div.stack", h("label.bar", box, "Include"), holder),
    read: (path, places) => (box.checked ? inner.read(path, places) : undefined),
  };
}

function object(schema, value, form) {
  const required = Array.isArray(schema.required) ? schema.required : [];
  // Stored schemas have sorted keys, and only `required` keeps the author's order.
  const names = new Set([...required, ...Object.keys(schema.properties), ...Object.keys(value ?? {})]);
  const fields = [...names].map((name) => {
    const about = { name, required: required.includes(name) };
    return [name, field(own(schema.properties, name), own(value, name), about, deeper(form))];
  });
  return {
    node: h(
      "div.fields",
      fields.map(([, each]) => each.node),
    ),
    read: (path, places) =>
      Object.fromEntries(fields.map(([name, each]) => [name, each.read(pathTo(path, name), places, path)])),
  };
}

function array(schema, values = [], form) {
  const items = new Set();
  const list = h("div.stack");
  function append(value) {
    const item = field(schema.items, value, { name: "Item", required: true }, deeper(afresh(form)));
    const remove = () => {
      items.delete(item);
      line.remove();
      add.focus();
    };
    const line = h("div.item", item.node, button("Remove", remove));
    items.add(item);
    list.append(line);
    return line;
  }
  const add = button("Add item", () => append().querySelector("input, select, textarea, button").focus());
  for (const value of values) append(value);
  const read = (path, places) =>
    [...items].map((item, index) => item.read(`${path}[${index}]`, places) ?? null);
  return { node: h("div.stack", list, h("div", add)), read };
}

/** With `mayBeBlank`, an empty box gives no value. Otherwise that of a text gives the empty text. */
function single(schema, value, mayBeBlank) {
  const usual = schema.default == null ? "" : `Default: ${wording(schema.default)}`;
  const choices = schema.choices ?? (schema.type === "boolean" && YES_OR_NO);
  const holds = (test) => value === undefined || test(value);
  if (choices && holds(() => choices.some(([each]) => areEqual(each, value))))
    return choice(choices, value, "const" in schema && !mayBeBlank ? null : usual || "Choose…");
  if (
    !choices &&
    schema.type === "string" &&
    holds(() => typeof value === "string" && (value || !mayBeBlank))
  )
    return text(schema, value, mayBeBlank, usual);
  if (schema.type === "decimal" && holds(() => isNumber(value) || (typeof value === "string" && value)))
    return decimal(value, usual);
  if (["integer", "number"].includes(schema.type) && holds(() => isNumber(value) || isUnparsed(value)))
    return parsed(h("input", { inputMode: "decimal", placeholder: usual || schema.type }), value, toNumber);
  return parsed(h("textarea", { rows: 2, placeholder: usual || "JSON", spellcheck: false }), value, toJson);
}

function text({ format, writeOnly }, value = "", mayBeBlank, usual) {
  const placeholder = usual || (own(EXAMPLES, format) ?? format ?? "");
  let node = h("input", {
    type: format === "date" ? "date" : writeOnly ? "password" : "text",
    placeholder,
    value,
  });
  // A date input drops what is no date, and any input drops line breaks.
  if (node.value !== value) node = h("textarea", { rows: 3, value });
  function read(path, places) {
    if (node.validity.badInput) places.get(path).fault = "is not a whole date";
    return node.value === "" && (mayBeBlank || format) ? undefined : node.value;
  }
  return { node, read };
}

const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i;

function decimal(value = "", usual) {
  const node = h("input", { inputMode: "decimal", placeholder: usual || "number", value: wording(value) });
  function read() {
    if (node.value === value) return value || undefined; // Text that was given in quotes stays text.
    const typed = node.value.trim();
    return NUMBER.test(typed) ? parseTyped(typed) : typed || undefined;
  }
  return { node, read };
}

function toNumber(typed) {
  const spelled = typed.replace(/^\+/, "").replace(/^(-?)\./, "$10.");
  if (!NUMBER.test(spelled)) throw new Error("this is not a number");
  if (/[.e]/i.test(spelled) && !Number.isFinite(Number(spelled))) throw new Error("this number is too large");
  return parseTyped(spelled);
}

function toJson(typed) {
  try {
    return parseTyped(typed);
  } catch {
    throw new Error("this is not JSON. Text needs double quotes");
  }
}

function parsed(node, value, parse) {
  node.value = own(value, UNPARSED) ?? JSON.stringify(value) ?? "";
  function read(path, places) {
    try {
      return node.value.trim() ? parse(node.value.trim()) : undefined;
    } catch (error) {
      places.get(path).fault = error.message;
      return { [UNPARSED]: node.value };
    }
  }
  return { node, read };
}

/** Nothing is chosen at first, so nobody approves by accident. `blank` is null for no such option. */
function choice(choices, value, blank) {
  const options = choices.map(([each, label], index) =>
    h("option", { value: index, selected: value !== undefined && areEqual(each, value) }, label),
  );
  const node = h("select", blank && h("option", { value: "" }, blank), options);
  return { node, read: () => choices[node.value]?.[0] };
}
