// JSON that keeps its numbers. A double would round a long one, drop the 0 of 19.90 and make null of 1e999.

export const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;
export const isNumber = (value) => typeof value === "number" || JSON.isRawJSON(value);

const parseKeeping = (text, isKept) =>
  JSON.parse(text, (_, value, found) =>
    typeof value === "number" && isKept(found.source, value) ? JSON.rawJSON(found.source) : value,
  );

/** What a person typed. A number that a double would spell otherwise stays as it was written. */
export const parseTyped = (text) => parseKeeping(text, (source, value) => source !== String(value));

/** What the server sent, in which only an integer can be too long for a double. */
export const parseReply = (text) =>
  /\d{16}/.test(text)
    ? parseKeeping(text, (source, value) => !Number.isSafeInteger(value) && /^-?\d+$/.test(source))
    : JSON.parse(text);

const byName = ([a], [b]) => (a < b ? -1 : 1);
const canonical = (value) =>
  JSON.stringify(JSON.parse(JSON.stringify(value)), (_, part) =>
    isObject(part) ? Object.fromEntries(Object.entries(part).sort(byName)) : part,
  );

export const areEqual = (a, b) => canonical(a) === canonical(b);

/** Whether `stored` is what the server makes of the text `sent`. It puts a Decimal's 19.90 in quotes. */
export function isStoredAs(sent, stored) {
  const align = (mine, theirs) => {
    if (JSON.isRawJSON(mine)) return mine.rawJSON === theirs ? theirs : mine;
    if (Array.isArray(mine)) return mine.map((part, index) => align(part, theirs?.[index]));
    if (!isObject(mine)) return mine;
    return Object.fromEntries(Object.entries(mine).map(([key, part]) => [key, align(part, theirs?.[key])]));
  };
  return areEqual(align(parseTyped(sent), stored), stored);
}
