// A run's steps, tries and waits on one time axis. Only a page of rows exists, however long the run.

import { wakeButton, wakeLabel } from "./cards.js";
import { h, update } from "./dom.js";
import { badge, button, count, duration, facts, failure, now, runLink, when } from "./parts.js";
import { brief, stored } from "./values.js";

const PAGE = 100;
const ALL = 2 ** 31;

const hasTrouble = (span) =>
  Boolean(
    span.error ||
    ["failed", "stalled", "refused"].includes(span.status) ||
    span.tries?.some((each) => each.error || each.trace.some((hop) => hop.outcome !== "served")),
  );
const nameOf = (span) => span.name || span.run_id || "answer";
const keyOf = (span) => `${span.kind} ${span.id || span.name} ${span.started_at}`;

export function timelinePanel(runId, refetch, signal) {
  let run;
  let stop = null; // where the page ends, or null to follow the newest
  let shown = { spans: [], end: 0 };
  const opened = new Set();
  const [rows, range, axis] = [h("div"), h("span.quiet"), h("span.axis")];
  const refilter = () => turnTo(null);
  const search = h("input", {
    type: "search",
    placeholder: "Find a step",
    ariaLabel: "Find a step",
    oninput: refilter,
  });
  const troubled = h("input", { type: "checkbox", onchange: refilter });
  const [first, earlier, later, latest] = ["First", "Earlier", "Later", "Latest"].map((label) =>
    button(label),
  );
  const pager = h("span.bar", first, earlier, later, latest);
  const tools = h(
    "div.bar.tools",
    h("h2", "Timeline"),
    range,
    h("span.gap"),
    h("label.bar", troubled, "Only failures"),
    search,
    pager,
  );
  const heads = h(
    "div.line.heads",
    h("span", "Step or wait"),
    h("span", "Status"),
    axis,
    h("span.took", "Took"),
  );
  const filtering = () => search.value !== "" || troubled.checked;
  const wanted = () => (filtering() || stop !== null ? ALL : PAGE);

  function turnTo(end) {
    const before = wanted();
    stop = end;
    shown.spans = [];
    if (wanted() !== before) refetch();
    if (wanted() === PAGE || run.timeline.length === run.span_count) show(run);
  }

  function show(fresh) {
    run = fresh;
    const text = search.value.toLowerCase();
    const spans = run.timeline.filter(
      (span) =>
        `${nameOf(span)} ${span.run_id ?? ""}`.toLowerCase().includes(text) &&
        (!troubled.checked || hasTrouble(span)),
    );
    const total = filtering() ? spans.length : run.span_count;
    const end = Math.min(stop ?? total, total);
    const start = Math.max(end - PAGE, 0);
    const unfetched = total - spans.length;
    const page = spans.slice(Math.max(start - unfetched, 0), Math.max(end - unfetched, 0));
    if (stop === null && start > 0 && wouldLoseOpenRow(page)) return turnTo(Math.max(shown.end, PAGE));
    shown = { spans: page, end };
    range.textContent =
      total > PAGE ? `${count(start + 1)}–${count(end)} of ${count(total)}` : total ? "" : "Nothing to show";
    pager.hidden = total <= PAGE;
    first.disabled = earlier.disabled = start === 0;
    later.disabled = latest.disabled = stop === null;
    first.onclick = () => turnTo(PAGE);
    earlier.onclick = () => turnTo(Math.max(start, PAGE));
    later.onclick = () => turnTo(end + PAGE < total ? end + PAGE : null);
    latest.onclick = refilter;
    showRows();
  }

  /** Following the newest rows stops where it would take away one that is being read. */
  function wouldLoseOpenRow(page) {
    const coming = new Set(page.map(keyOf));
    return shown.spans.map(keyOf).some((key) => opened.has(key) && !coming.has(key));
  }

  function showRows() {
    update(rows, shown.spans.map(row));
    draw();
  }

  function row(span) {
    const [key, open] = [keyOf(span), opened.has(keyOf(span))];
    function ontoggle({ target }) {
      if (target.open === opened.has(key)) return;
      opened[target.open ? "add" : "delete"](key);
      showRows();
    }
    return h("details", { key, open, ontoggle }, spanLine(span), open && spanBody(runId, span, refetch));
  }

  function draw() {
    const bars = [...rows.querySelectorAll(".track i")];
    const endOf = ({ period }) =>
      period.ended_at ?? (period.status === "dropped" ? period.started_at : (run.ended_at ?? now()));
    const from = Math.min(...bars.map((bar) => bar.period.started_at));
    const length = Math.max(...bars.map(endOf), from + 0.001) - from;
    for (const bar of bars) {
      bar.style.left = `${(99 * (bar.period.started_at - from)) / length}%`;
      bar.style.width = `${(99 * Math.max(endOf(bar) - bar.period.started_at, 0)) / length}%`;
    }
    for (const cell of rows.querySelectorAll(".took"))
      update(cell, cell.period && duration(endOf(cell) - cell.period.started_at));
    axis.replaceChildren(
      ...(bars.length
        ? [h("span", new Date(from * 1000).toLocaleTimeString()), h("span", `+${duration(length)}`)]
        : []),
    );
  }

  const node = h("section", tools, h("div.card.timeline", heads, rows));
  const ticker = setInterval(() => run && !run.ended_at && draw(), 1000);
  signal.addEventListener("abort", () => clearInterval(ticker));
  return { node, show, wanted };
}

function spanLine(span) {
  const status = span.status === "open" ? "waiting" : span.status;
  const bars = [
    h(span.tries ? "i.between" : `i.${status || "event"}`, { period: span }),
    (span.tries ?? []).slice(-PAGE).map((period) => h(`i.${period.status}`, { period })),
  ];
  const note =
    span.attempts > 1 ? `${span.attempts} tries` : ["step", "event"].includes(span.kind) ? "" : span.kind;
  const timed = span.kind !== "event" && status !== "dropped";
  const name = span.run_id
    ? [span.name, " ", runLink(span.run_id)]
    : [nameOf(span), h("span.quiet", span.kind === "step" && ` #${span.id}`, note && ` (${note})`)];
  return h(
    "summary.line",
    h("span.clip", { title: `${span.name} ${span.run_id ?? ""}`.trim() }, name),
    h("span", status ? badge(status) : null),
    h("span.track", bars),
    h("span.took", { period: timed ? span : null }),
  );
}

function spanBody(runId, span, refetch) {
  const values = ["request", "answer", "value"]
    .filter((name) => name in span)
    .map((name) => [name, name === "value" ? stored(runId, span.value) : brief(span[name])]);
  const about = [
    ["id", span.id || null],
    ["began", when(span.started_at)],
    ["due", span.due && when(span.due)],
    ["run", span.run_id && runLink(span.run_id)],
  ];
  return h(
    "div.stack.padded",
    facts([...about, ...values]),
    span.status === "open" && wakeLabel(span) && h("div", wakeButton(runId, span, refetch)),
    span.error && failure(span.error),
    span.tries?.slice(-PAGE).map(tryOf),
  );
}

function tryOf({ attempt, status, started_at, ended_at, error, trace }) {
  const hops = trace.map((hop) =>
    h("p", badge(hop.outcome), ` ${hop.candidate} `, h("span.quiet", hop.error)),
  );
  const title = h(
    "div.bar",
    h("strong", `Try ${attempt}`),
    badge(status),
    ended_at && h("span.quiet", duration(ended_at - started_at)),
  );
  return h("div.try", { key: attempt }, title, hops, error && failure(error));
}
