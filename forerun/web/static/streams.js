// A run's streams. Each shows its latest chunks, and is read only while its panel is open.

import { get, runPath } from "./api.js";
import { h, update } from "./dom.js";
import { count } from "./parts.js";

const KEPT = 2000;
// An open connection for each stream would use up the six that a browser has for all tabs, so they are polled.
const [FLOWING_MS, QUIET_MS] = [100, 500];

export function streamsPanel(runId, signal) {
  const list = h("div.stack");
  const node = h("section", { hidden: true }, h("h2", "Streams"), list);
  const streams = new Map();
  function show(run) {
    for (const name of Object.keys(run.streams)) {
      if (!streams.has(name)) {
        streams.set(name, stream(runId, name, signal));
        list.append(streams.get(name).node);
      }
      streams.get(name).show(run);
    }
    node.hidden = !streams.size;
  }
  return { node, show };
}

function stream(runId, name, signal) {
  const [output, state] = [h("pre.stream", { tabIndex: 0, ariaLabel: `Stream ${name}` }), h("span.quiet")];
  const node = h(
    "details.card.padded",
    { open: name === "default", ontoggle: follow },
    h("summary", name, state),
    output,
  );
  let run;
  let next = 0;
  let isFollowing = false;
  let changes = 0;

  const strike = (part) =>
    Object.assign(part, { className: "abandoned", title: "From a try that didn't complete" });

  function add({ index, value, execution, abandoned }) {
    const part = h("span", { execution }, typeof value === "string" ? value : `${JSON.stringify(value)}\n`);
    output.append(abandoned ? strike(part) : part);
    if (output.childElementCount > KEPT) output.firstChild.remove();
    next = index + 1;
  }

  /** Resolves to whether there were new chunks. */
  async function read() {
    const start = Math.max(next, run.streams[name] - KEPT);
    if (start > next) output.replaceChildren();
    const { chunks, abandoned } = await get(runPath(runId, ["chunks", name], { start }), signal);
    const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 20;
    const voided = new Set(abandoned);
    for (const part of output.children) if (voided.has(part.execution)) strike(part);
    chunks.forEach(add);
    if (atEnd) output.scrollTop = output.scrollHeight;
    return chunks.length > 0;
  }

  function describe(status = run.status === "running" ? "live" : run.status) {
    const length = Math.max(next, run.streams[name]);
    const cut = length > KEPT ? `, last ${count(KEPT)} shown` : "";
    update(state, ` ${count(length)} ${length === 1 ? "chunk" : "chunks"}${cut} · ${status}`);
  }

  /** A run that isn't running emits nothing, so its stream is read again only when the run changes. */
  async function follow() {
    if (isFollowing) return;
    isFollowing = true;
    while (node.open && !signal.aborted) {
      const seen = changes;
      let isFlowing = false;
      try {
        if (!document.hidden) {
          isFlowing = await read();
          describe();
          if (!isFlowing && run.status !== "running" && seen === changes) break;
        }
      } catch (error) {
        describe(error.message);
      }
      const isBehind = isFlowing && next < run.streams[name];
      if (!isBehind) await new Promise((resolve) => setTimeout(resolve, isFlowing ? FLOWING_MS : QUIET_MS));
    }
    isFollowing = false;
  }

  function show(fresh) {
    run = fresh;
    changes++;
    describe();
    follow();
  }
  return { node, show };
}
