// Turns a JSON Schema into inputs. The server judges the value, so nothing is validated here.
//
// A field has `node`, and `read(path, places)`, which gives its value (undefined to leave it out) and notes in
// `places`, under that path, the `node` where a refusal belongs and whether a required value is `missing`.

import { parseKeeping } from "./api.js";
import { button, capital, fill, h } from "./dom.js";

const MOST_FIELDS = 300;
const DEEPEST = 12;
let serial = 0;

export const formFor = (schema) =>
  field(schema, { name: "Value", required: true }, { root: schema, left: MOST_FIELDS }, 0);

/** As the server spells it. */
const pathTo = (path, name) =>
  /^[a-zA-Z]\w*$/.test(name) ? `${path}.${name}` : `${path}['${name.replace(/['\\]/g, "\\$&")}']`;

const isObject = (value) => value?.constructor === Object;
const wording = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** A long number reaches the server as it was typed, and not rounded to a double. */
const parseTyped = (text) => parseKeeping(text, (source) => source.length > 15);

function follow(reference, root) {
  if (!/^#(\/|$)/.test(reference)) return undefined;
  const names = reference
    .split("/")
    .slice(1)
    .map((part) => decodeURI(part).replaceAll("~1", "/").replaceAll("~0", "~"));
  return names.reduce((found, name) => found?.[name], root);
}

/** Follows references, and takes "or null" out into `nullable`. */
function simplify(schema, root) {
  for (let hops = 0; hops < DEEPEST && isObject(schema); hops++) {
    const { $ref, allOf, anyOf, oneOf, ...rest } = schema;
    const branches = anyOf ?? oneOf;
    const others = branches?.filter((each) => each.type !== "null");
    if ($ref) schema = { ...follow($ref, root), title: undefined, ...rest };
    else if (allOf?.length === 1) schema = { ...allOf[0], ...rest };
    else if (others?.length === 1) schema = { ...others[0], ...rest, nullable: branches.length > 1 };
    else if (branches?.every((each) => isObject(each) && "const" in each))
      return { ...rest, enum: branches.map((each) => each.const) };
    else if (allOf || branches) return { title: rest.title, description: rest.description };
    else if (!Array.isArray(rest.type)) return rest;
    else {
      const types = rest.type.filter((each) => each !== "null");
      return {
        ...rest,
        type: types.length === 1 ? types[0] : undefined,
        nullable: types.length < rest.type.length,
      };
    }
  }
  return {};
}

function field(given, { name, required }, form, depth) {
  const schema = simplify(given, form.root);
  const optional = !required || Boolean(schema.nullable);
  const title =
    depth === 0 && schema.properties ? null : (schema.title ?? capital(name.replaceAll("_", " ")));
  const roomy = --form.left > 0 && depth < DEEPEST;
  const group = roomy && groupFor(schema);
  const control = group ? (optional ? later : group)(schema, form, depth) : single(schema, optional);
  const fault = h("p.fault", { id: `fault-${++serial}` });
  const caption = [title, optional && h("span.quiet", " optional")];
  const help = typeof schema.description === "string" && h("small.quiet", schema.description);
  if (!group) control.node.setAttribute("aria-describedby", fault.id);
  const node = group
    ? h(title ? "fieldset" : "div.stack", title && h("legend", caption), help, control.node, fault)
    : h("div", h("label.field", h("span", caption), control.node), help, fault);
  function read(path, places, parent) {
    const place = { node: fault, parent };
    places.set(path, place);
    const value = control.read(path, places);
    place.missing = value === undefined && !optional && parent !== undefined;
    return value === undefined && required && schema.nullable ? null : value;
  }
  return { node, read };
}

function groupFor(schema) {
  if (schema.enum || "const" in schema) return null;
  if (isObject(schema.properties)) return object;
  return schema.type === "array" && isObject(schema.items) && !schema.prefixItems ? array : null;
}

/** An optional group is built only when asked for, which also ends a recursive schema. */
function later(schema, form, depth) {
  let inner = null;
  const holder = h("div");
  const onchange = ({ target }) => {
    inner = target.checked ? groupFor(schema)(schema, { ...form, left: MOST_FIELDS }, depth) : null;
    fill(holder, inner?.node);
  };
  const toggle = h("label.bar", h("input", { type: "checkbox", onchange }), "Include");
  return { node: h("div.stack", toggle, holder), read: (path, places) => inner?.read(path, places) };
}

function object(schema, form, depth) {
  const required = Array.isArray(schema.required) ? schema.required : [];
  // Stored schemas have sorted keys, and only `required` keeps the author's order.
  const fields = [...new Set([...required, ...Object.keys(schema.properties)])].map((name) => [
    name,
    field(schema.properties[name], { name, required: required.includes(name) }, form, depth + 1),
  ]);
  return {
    node: h(
      "div.fields",
      fields.map(([, each]) => each.node),
    ),
    read: (path, places) =>
      Object.fromEntries(fields.map(([name, each]) => [name, each.read(pathTo(path, name), places, path)])),
  };
}

function array(schema, form, depth) {
  const items = new Set();
  const list = h("div.stack");
  const add = button("Add item", () => {
    const item = field(
      schema.items,
      { name: "Item", required: true },
      { ...form, left: MOST_FIELDS },
      depth + 1,
    );
    const remove = () => {
      items.delete(item);
      line.remove();
      add.focus();
    };
    const line = h("div.item", item.node, button("Remove", remove));
    items.add(item);
    list.append(line);
    line.querySelector("input, select, textarea, button").focus();
  });
  const read = (path, places) =>
    [...items].map((item, index) => item.read(`${path}[${index}]`, places) ?? null);
  return { node: h("div.stack", list, h("div", add)), read };
}

function single(schema, optional) {
  const usual = schema.default == null ? "" : `Default: ${wording(schema.default)}`;
  if ("const" in schema) return choice([schema.const], wording, optional && usual);
  if (Array.isArray(schema.enum)) return choice(schema.enum, wording, usual);
  if (schema.type === "boolean") return choice([true, false], (value) => (value ? "Yes" : "No"), usual);
  if (schema.type === "string") {
    const node = h("input", {
      type: schema.format === "date" ? "date" : "text",
      placeholder: usual || (schema.format ?? ""),
    });
    return { node, read: () => (node.value === "" && optional ? undefined : node.value) };
  }
  const numeric = schema.type === "integer" || schema.type === "number";
  const node = numeric
    ? h("input", { inputMode: "decimal", placeholder: usual || schema.type })
    : h("textarea", { rows: 2, placeholder: usual || "JSON", spellcheck: false });
  function read(path) {
    try {
      return node.value.trim() ? parseTyped(node.value) : undefined;
    } catch {
      const message = numeric ? "this is not a number" : "this is not JSON. Text needs double quotes";
      throw Object.assign(new Error(message), { faults: [{ path, message }] });
    }
  }
  return { node, read };
}

/** Nothing is chosen at first, so nobody approves by accident. `blank` is false for no such option. */
function choice(values, label, blank) {
  const options = values.map((value, index) => h("option", { value: index }, label(value)));
  const node = h("select", blank !== false && h("option", { value: "" }, blank || "Choose…"), options);
  return { node, read: () => values[node.value] };
}
