// Reads as much of a JSON Schema as a form needs. What it can't make out comes back as `{}`, which is any value.

import { isObject } from "./json.js";

const MOST_HOPS = 12;

function follow(reference, root) {
  if (!/^#(\/|$)/.test(reference)) return undefined;
  // Unlike decodeURIComponent, this leaves a stray % as it is, and so does the server.
  const pointer = new URLSearchParams(`to=${reference.replace(/[+&]/g, encodeURIComponent)}`).get("to");
  const names = pointer.split("/").slice(1);
  return names.reduce((found, name) => found?.[name.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}

export const wording = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Pairs of a value and its label, if the schema lists its values. */
function choicesOf(schema) {
  if (!isObject(schema)) return undefined;
  if ("const" in schema) return [[schema.const, wording(schema.title ?? schema.const)]];
  return Array.isArray(schema.enum) ? schema.enum.map((value) => [value, wording(value)]) : undefined;
}

/**
 * Follows references, takes "or null" out into `nullable`, and lists `choices`. "A number or text", which is how
 * pydantic describes a Decimal, becomes the type "decimal".
 */
export function simplify(schema, root) {
  for (let hops = 0; hops < MOST_HOPS && isObject(schema); hops++) {
    const { $ref, allOf, anyOf, oneOf, ...rest } = schema;
    const branches =
      anyOf ?? oneOf ?? (Array.isArray(rest.type) ? rest.type.map((type) => ({ type })) : null);
    if ($ref) schema = { ...follow($ref, root), title: undefined, ...rest };
    else if (allOf?.length === 1) schema = { ...allOf[0], ...rest };
    else if (allOf) return { title: rest.title, description: rest.description };
    else if (!branches) return { ...rest, choices: choicesOf({ ...rest, title: undefined }) };
    else {
      const others = branches.filter((each) => each.type !== "null");
      if (Array.isArray(rest.type)) delete rest.type;
      if (others.length < branches.length) rest.nullable = true;
      if (others.length !== 1 || "const" in Object(others[0])) return union(others, rest, root);
      schema = { ...others[0], ...rest };
    }
  }
  return {};
}

function union(branches, { title, description, nullable, default: usual }, root) {
  const about = { title, description, nullable, default: usual };
  const choices = branches.map((each) => choicesOf(each.$ref ? follow(each.$ref, root) : each));
  if (choices.every(Boolean)) return { ...about, choices: choices.flat() };
  const types = branches.map((each) => each.type).sort();
  return types.join() === "number,string" ? { ...about, type: "decimal" } : about;
}

/** The server knows a Decimal, and keeps the places of 19.90. But it refuses 1e999, and may round 17 digits. */
const isPastFloat = (text) =>
  /[.e]/i.test(text) &&
  (!Number.isFinite(Number(text)) || text.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "").length > 15);

/** Puts a decimal in quotes if a float can't hold it. */
export function quoteDecimals(given, value, root = given) {
  const schema = simplify(given, root);
  if (JSON.isRawJSON(value))
    return schema.type === "decimal" && isPastFloat(value.rawJSON) ? value.rawJSON : value;
  if (Array.isArray(value))
    return value.map((item, index) => quoteDecimals(schema.prefixItems?.[index] ?? schema.items, item, root));
  if (!isObject(value)) return value;
  const schemaOf = (name) => schema.properties?.[name] ?? schema.additionalProperties;
  return Object.fromEntries(
    Object.entries(value).map(([name, part]) => [name, quoteDecimals(schemaOf(name), part, root)]),
  );
}
