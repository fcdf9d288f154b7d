// A stream's latest chunks, live while its panel is open.

import { events, runPath } from "./api.js";
import { count, h } from "./dom.js";

const KEPT = 2000;
const RECONNECT_MS = 2000;

export function streamPanel(runId, name, length, leaving) {
  const [output, state] = [h("pre.stream", { tabIndex: 0, ariaLabel: `Stream ${name}` }), h("span.quiet")];
  const executions = new Map();
  let next = Math.max(length - KEPT, 0);
  let closing;

  function add({ index, value, step_id, execution }) {
    if (executions.has(step_id) && executions.get(step_id) !== execution) {
      for (const node of output.children) if (node.step === step_id) node.classList.add("abandoned");
    }
    executions.set(step_id, execution);
    output.append(
      h("span", { step: step_id }, typeof value === "string" ? value : `${JSON.stringify(value)}\n`),
    );
    if (output.childElementCount > KEPT) output.firstChild.remove();
    next = index + 1;
  }

  async function follow(signal) {
    try {
      for await (const batch of events(runPath(runId, ["streams", name], { start: next }), signal)) {
        const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 20;
        for (const { kind, data } of batch) if (kind === "chunk") add(data);
        if (atEnd) output.scrollTop = output.scrollHeight;
        const { status, error } = batch.at(-1)?.data ?? {};
        state.textContent = ` ${count(next)} chunks${next > KEPT ? `, last ${count(KEPT)} shown` : ""} · ${error ?? status ?? "live"}`;
        if (status && status !== "stalled") return;
      }
    } catch {
      if (!signal.aborted) state.textContent = " reconnecting";
    }
    setTimeout(() => signal.aborted || follow(signal), RECONNECT_MS);
  }

  // Browsers allow a server six connections, so one stream is open at a time.
  const node = h(
    "details.card.padded",
    { name: "stream", open: name === "default" },
    h("summary", name, state),
    output,
  );
  node.ontoggle = () => {
    closing?.abort();
    closing = new AbortController();
    if (node.open) follow(AbortSignal.any([leaving, closing.signal]));
    else state.textContent = "";
  };
  return node;
}
