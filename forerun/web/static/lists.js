// The run list, the inbox and the health of routes.

import { query, watch } from "./api.js";
import { board } from "./board.js";
import { questionCard } from "./cards.js";
import { h, update } from "./dom.js";
import { badge, count, heading, now, pager, runsHash, runTable, statusLinks, table, when } from "./parts.js";

const STATUSES = ["running", "waiting", "suspended", "stalled", "queued", "failed", "completed", "cancelled"];
const LINKED_FILTERS = ["parent", "workflow", "version", "until"];
const FILTERS = ["q", "status", "since", "before", ...LINKED_FILTERS];
const PERIODS = [
  ["", "Any time"],
  ["1h", "Last hour"],
  ["1d", "Last day"],
  ["7d", "Last week"],
];
const COUNTING_THRIFT = 50; // A count scans an index, which takes a while in a large store.

function select(ariaLabel, options, value, onchange) {
  if (value && !options.some(([each]) => each === value)) options = [...options, [value, value]];
  const option = ([each, label]) => h("option", { value: each, selected: each === value }, label);
  return h("select", { ariaLabel, onchange }, options.map(option));
}

export function runsView(params, scope) {
  const filter = Object.fromEntries(FILTERS.map((name) => [name, params.get(name)]));
  const hash = (before) => runsHash({ ...filter, before });
  const [list, counts, tags] = [h("div"), h("div.totals"), h("span.bar")];
  const placeholder = "Start of an id, a workflow's name, or attribute=value";
  const search = h("input", {
    type: "search",
    value: filter.q,
    placeholder,
    ariaLabel: "Search runs",
    oninput: change,
  });
  const status = select(
    "Status",
    [["", "Any status"], ...STATUSES.map((each) => [each, each])],
    filter.status,
    change,
  );
  const since = select("Started", PERIODS, filter.since, change);

  function change() {
    Object.assign(filter, { q: search.value.trim(), status: status.value, since: since.value, before: null });
    history.replaceState(null, "", hash());
    showTags();
    refresh();
    recount();
  }
  /** Other views link here with filters that have no input. */
  function showTags() {
    const without = (name) => runsHash({ ...filter, before: null, [name]: null });
    const tag = (name) =>
      h("a.tag", { href: without(name), title: "Remove this filter" }, `${name}: ${filter[name]} ×`);
    update(tags, LINKED_FILTERS.filter((name) => filter[name]).map(tag));
  }
  function show({ runs, next }) {
    const none = h("p.empty", filter.before ? "No older run matches." : "No run matches.");
    const pages = pager(["Newest", filter.before && hash()], ["Older", next && hash(next)]);
    update(list, runs.length ? runTable(runs) : none, pages);
  }
  const refresh = watch(() => `api/runs${query(filter)}`, show, scope);
  const recount = watch(
    () => `api/counts${query({ ...filter, status: null, before: null })}`,
    (reply) => update(counts, statusLinks(reply.counts, { ...filter, before: null })),
    { signal: scope.signal, report: (error) => error && update(counts), thrift: COUNTING_THRIFT },
  );
  showTags();
  const title = heading(filter.parent ? `Children of ${filter.parent}` : "Runs");
  return [title, h("div.bar.filters", search, status, since, tags), counts, list];
}

export function inboxView(params, scope) {
  const after = params.get("after");
  const [waiting, foot] = [h("p.quiet.filters"), h("div")];
  const keyOf = (wait) => `${wait.id} ${wait.run_id}`;
  const cards = board(keyOf, (wait) => questionCard(wait, refresh), scope.signal);
  function show({ suspensions, next, total }) {
    update(waiting, total ? `${count(total)} waiting for an answer` : "No run is waiting for an answer.");
    cards.show(suspensions);
    const elsewhere = total > 0 && !suspensions.length && h("p.empty", "They are all on earlier pages.");
    update(
      foot,
      elsewhere,
      pager(["Oldest", after && "#/inbox"], ["Newer", next && `#/inbox?after=${next}`]),
    );
  }
  const refresh = watch(() => `api/inbox${query({ after, limit: 20 })}`, show, scope);
  return [heading("Inbox"), waiting, cards.node, foot];
}

export function routesView(_, scope) {
  const list = h("div");
  const heads = ["Route", "Candidate", "State", "Failures", "Last failure", "Back"];
  const show = ({ candidates }) =>
    update(
      list,
      candidates.length
        ? table(heads, candidates.map(candidateRow))
        : h("p.empty", "No route has been used."),
    );
  watch(() => "api/routes", show, scope);
  return [heading("Routes"), list];
}

function candidateRow({ route, key, state, kind_failures, last_failure, open_until, cooldown_until }) {
  const failures = Object.entries(kind_failures).map(([kind, times]) => `${times} ${kind}`);
  const back = Math.max(open_until ?? 0, cooldown_until ?? 0);
  return [
    `${route} ${key}`,
    route,
    key,
    state === "open" ? badge("failed", "circuit open") : badge(state),
    failures.join(", ") || null,
    last_failure && when(last_failure),
    back > now() && when(back),
  ];
}
