// A run's steps, tries and waits on one time axis. Only a page of rows exists, however long the run.

import { badge, brief, button, count, duration, facts, failure, h, now, runLink, sync, when } from "./dom.js";

const PAGE = 100;
const ALL = 2 ** 31;

const hasTrouble = (span) =>
  Boolean(
    span.error ||
    span.tries?.some((each) => each.error || each.trace.some((hop) => hop.outcome !== "served")),
  );
const nameOf = (span) => span.name || span.run_id || "answer";

export function timelinePanel(refetch) {
  let run;
  let stop = null; // where the page ends, or null to follow the newest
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
    if (wanted() !== before) refetch();
    if (wanted() === PAGE || run.timeline.length === run.span_count) show(run);
  }

  function show(fresh) {
    run = fresh;
    const text = search.value.toLowerCase();
    const spans = run.timeline.filter(
      (span) => nameOf(span).toLowerCase().includes(text) && (!troubled.checked || hasTrouble(span)),
    );
    const total = filtering() ? spans.length : run.span_count;
    const end = Math.min(stop ?? total, total);
    const start = Math.max(end - PAGE, 0);
    const unfetched = total - spans.length;
    sync(rows, spans.slice(Math.max(start - unfetched, 0), Math.max(end - unfetched, 0)), (span) =>
      spanRow(span, opened),
    );
    range.textContent =
      total > PAGE ? `${count(start + 1)}–${count(end)} of ${count(total)}` : total ? "" : "Nothing to show";
    pager.hidden = total <= PAGE;
    first.disabled = earlier.disabled = start === 0;
    later.disabled = latest.disabled = stop === null;
    first.onclick = () => turnTo(PAGE);
    earlier.onclick = () => turnTo(Math.max(start, PAGE));
    later.onclick = () => turnTo(end + PAGE < total ? end + PAGE : null);
    latest.onclick = refilter;
    draw();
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
      cell.textContent = cell.period ? duration(endOf(cell) - cell.period.started_at) : "";
    axis.replaceChildren(
      ...(bars.length
        ? [h("span", new Date(from * 1000).toLocaleTimeString()), h("span", `+${duration(length)}`)]
        : []),
    );
  }

  const node = h("section", tools, h("div.card.timeline", heads, rows));
  const ticker = setInterval(
    () => (node.isConnected ? run && !run.ended_at && draw() : clearInterval(ticker)),
    1000,
  );
  return { node, show, wanted };
}

function spanRow(span, opened) {
  const key = `${span.kind} ${span.id} ${span.started_at}`;
  const status = span.status === "open" ? "waiting" : span.status;
  const bars = [
    h(span.tries ? "i.between" : `i.${status || "event"}`, { period: span }),
    (span.tries ?? []).slice(-PAGE).map((period) => h(`i.${period.status}`, { period })),
  ];
  const note =
    span.attempts > 1 ? `${span.attempts} tries` : ["step", "event"].includes(span.kind) ? "" : span.kind;
  const timed = span.kind !== "event" && status !== "dropped";
  const summary = h(
    "summary.line",
    h("span.clip", { title: nameOf(span) }, nameOf(span), h("span.quiet", ` ${note}`)),
    h("span", status ? badge(status) : null),
    h("span.track", bars),
    h("span.took", { period: timed ? span : null }),
  );
  const node = h("details", { open: opened.has(key) }, summary);
  node.ontoggle = () => {
    opened[node.open ? "add" : "delete"](key);
    if (node.open && node.children.length === 1) node.append(spanBody(span));
  };
  return node;
}

function spanBody(span) {
  const values = ["request", "answer", "value"]
    .filter((name) => name in span)
    .map((name) => [name, brief(span[name])]);
  const about = [
    ["id", span.id || null],
    ["began", when(span.started_at)],
    ["due", span.due && when(span.due)],
    ["run", span.run_id && runLink(span.run_id)],
  ];
  return h(
    "div.stack.padded",
    facts([...about, ...values]),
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
  return h("div.try", title, hops, error && failure(error));
}
