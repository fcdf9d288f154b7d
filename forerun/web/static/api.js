// Talks to the server. The token travels only in a header, so no other site can make a browser send it.

const TOKEN = "forerun-token";

export const signIn = (token) => localStorage.setItem(TOKEN, token);

class Refusal extends Error {
  constructor(status, { error, faults = [] }) {
    super(error);
    Object.assign(this, { status, faults });
  }
}

/** As JSON.parse, but a number for which `isKept(source, value)` holds stays as it was written. */
export const parseKeeping = (text, isKept) =>
  JSON.parse(text, (_, value, found) =>
    typeof value === "number" && found && isKept(found.source, value) ? JSON.rawJSON(found.source) : value,
  );

const isHugeInteger = (source, value) => !Number.isSafeInteger(value) && /^-?\d+$/.test(source);
const parse = (text) => (/\d{16}/.test(text) ? parseKeeping(text, isHugeInteger) : JSON.parse(text));

export function query(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** A URL can't have `.` or `..` as a segment, so those ids go in the query. */
export function runPath(id, parts = [], values = {}) {
  const dots = /^\.\.?$/.test(id);
  const segments = [dots ? "-" : id, ...parts].map(encodeURIComponent);
  return `api/runs/${segments.join("/")}${query({ ...values, id: dots ? id : null })}`;
}

async function request(path, options = {}) {
  const token = localStorage.getItem(TOKEN);
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const reply = await fetch(path, { ...options, headers });
  if (reply.ok || reply.status === 304) return reply;
  throw new Refusal(reply.status, await reply.json().catch(() => ({ error: `HTTP ${reply.status}` })));
}

export async function post(path, body, headers = {}) {
  const options = { method: "POST", body, headers: { "Content-Type": "application/json", ...headers } };
  return (await request(path, options)).json();
}

/** Reads `path()` again and again until `signal` aborts, and shows what changed. `refresh` reads it now. */
export function watch(path, show, { signal, report }) {
  let tag, timer;
  let turn = 0;
  async function refresh() {
    clearTimeout(timer);
    const [mine, began] = [++turn, performance.now()];
    if (signal.aborted) return;
    try {
      if (!document.hidden || mine === 1) {
        const reply = await request(path(), { signal, headers: tag ? { "If-None-Match": tag } : {} });
        const text = await reply.text();
        if (mine !== turn) return;
        if (reply.status !== 304) show(parse(text));
        tag = reply.headers.get("ETag");
        report(null);
      }
    } catch (error) {
      if (!signal.aborted && mine === turn) report(error);
    }
    // A read that is slow for the server is made less often.
    if (mine === turn)
      timer = setTimeout(refresh, Math.min(Math.max(1000, 3 * (performance.now() - began)), 10000));
  }
  refresh();
  return refresh;
}

/** Yields batches of server-sent events. EventSource can't send the token. */
export async function* events(path, signal) {
  const reader = (await request(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const blocks = (rest + part.value).split("\n\n");
    rest = blocks.pop();
    const found = blocks.map((block) => /^(?:event: (\w+)|id: \d+)\ndata: (.*)$/.exec(block)).filter(Boolean);
    yield found.map(([, kind = "chunk", data]) => ({ kind, data: parse(data) }));
  }
}
