// Talks to the server. The token travels only in a header, so no other site can make a browser send it.

import { parseReply } from "./json.js";
import { released } from "./pointer.js";

const TOKEN = "forerun-token";
const SLOW_READ_MS = 8000;
const LONGEST_WRITE_MS = 30000; // The server itself waits up to 15 s for a verdict.

// A header can't hold other characters. The server refuses what is left of such a token.
export const signIn = (token) => localStorage.setItem(TOKEN, token.replace(/[^!-~]/g, "?"));
export const hasToken = () => Boolean(localStorage.getItem(TOKEN));
export const freshKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

class Refusal extends Error {
  constructor(status, { error, faults = [] }) {
    super(error);
    Object.assign(this, { status, faults });
  }
}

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

/** Gives the reply with its whole `body`. No request stays open, as all tabs share six connections. */
async function request(path, options, ifLost = "The server can't be reached, so this may be out of date.") {
  const token = localStorage.getItem(TOKEN);
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  let reply, body;
  try {
    reply = await fetch(path, { ...options, headers });
    body = await reply.text();
  } catch {
    throw new Error(ifLost);
  }
  if (reply.ok || reply.status === 304) return { status: reply.status, tag: reply.headers.get("ETag"), body };
  if (reply.status === 401) dispatchEvent(new Event("unauthorised"));
  const isOurs = reply.headers.get("Content-Type") === "application/json";
  throw new Refusal(
    reply.status,
    isOurs ? JSON.parse(body) : { error: `The server replied with HTTP ${reply.status}.` },
  );
}

export const get = async (path, signal) => parseReply((await request(path, { signal })).body);

/** Requests that have the same `key` act once. */
export async function post(path, { body, key } = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  const options = { method: "POST", body, headers, signal: AbortSignal.timeout(LONGEST_WRITE_MS) };
  const ifLost = "The server didn't reply, so this may not be stored. It is safe to try again.";
  return parseReply((await request(path, options, ifLost)).body);
}

/**
 * Reads `path()` again and again until `signal` aborts, and shows what changed. `refresh` reads it now. Between reads
 * it waits for a second, or up to ten if that is `thrift` times as long as the server took.
 */
export function watch(path, show, { signal, report = () => {}, thrift = 3 }) {
  let tag, timer;
  let turn = 0;
  async function refresh() {
    clearTimeout(timer);
    if (signal.aborted) return;
    const [mine, began] = [++turn, performance.now()];
    const isCurrent = () => mine === turn && !signal.aborted;
    const slow = new Error("The server is slow to reply, so this may be out of date.");
    const warning = setTimeout(() => isCurrent() && report(slow), SLOW_READ_MS);
    try {
      if (!document.hidden || mine === 1) {
        const reply = await request(path(), { signal, headers: tag ? { "If-None-Match": tag } : {} });
        await released();
        if (!isCurrent()) return;
        if (reply.status !== 304) show(parseReply(reply.body));
        tag = reply.tag;
        report(null);
      }
    } catch (error) {
      tag = null;
      if (isCurrent()) report(error);
    } finally {
      clearTimeout(warning);
    }
    if (isCurrent())
      timer = setTimeout(refresh, Math.min(Math.max(1000, thrift * (performance.now() - began)), 10000));
  }
  document.addEventListener("visibilitychange", refresh, { signal });
  refresh();
  return refresh;
}
