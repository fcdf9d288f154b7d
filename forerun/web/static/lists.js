// The run list, the inbox and the health of routes.

import { query, watch } from "./api.js";
import { board } from "./board.js";
import { questionCard } from "./cards.js";
import { h, update } from "./dom.js";
import { badge, count, heading, now, runsHash, runTable, table, when } from "./parts.js";

const STATUSES = ["running", "waiting", "suspended", "stalled", "queued", "failed", "completed", "cancelled"];
const FILTERS = ["q", "status", "parent", "before"];

/** Each link is a label and an address, which is empty if there is no such page. */
const pager = (...links) =>
  h("div.bar.pager", links.map(([key, href]) => Boolean(href) && h("a.button", { key, href }, key)));

export function runsView(params, scope) {
  const filter = Object.fromEntries(FILTERS.map((name) => [name, params.get(name)]));
  const hash = (before) => runsHash({ ...filter, before });
  const list = h("div");
  const placeholder = "Start of an id, a workflow's name, or attribute=value";
  const search = h("input", { type: "search", value: filter.q, placeholder, ariaLabel: "Search runs", oninput: change });
  const options = [h("option", { value: "" }, "Any status"), STATUSES.map((each) => h("option", each))];
  const status = h("select", { ariaLabel: "Status", onchange: change }, options);
  status.value = filter.status ?? "";

  function change() {
    Object.assign(filter, { q: search.value.trim(), status: status.value, before: null });
    history.replaceState(null, "", hash());
    refresh();
  }
  function show({ runs, next }) {
    const none = h("p.empty", filter.before ? "No older run matches." : "No run matches.");
    const pages = pager(["Newest", filter.before && hash()], ["Older", next && hash(next)]);
    update(list, runs.length ? runTable(runs) : none, pages);
  }
  const refresh = watch(() => `api/runs${query(filter)}`, show, scope);
  const title = heading(filter.parent ? `Children of ${filter.parent}` : "Runs");
  return [title, h("div.bar.filters", search, status), list];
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
    update(foot, elsewhere, pager(["Oldest", after && "#/inbox"], ["Newer", next && `#/inbox?after=${next}`]));
  }
  const refresh = watch(() => `api/inbox${query({ after, limit: 20 })}`, show, scope);
  return [heading("Inbox"), waiting, cards.node, foot];
}

export function routesView(_, scope) {
  const list = h("div");
  const heads = ["Route", "Candidate", "State", "Failures", "Last failure", "Back"];
  const show = ({ candidates }) =>
    update(list, candidates.length ? table(heads, candidates.map(candidateRow)) : h("p.empty", "No route has been used."));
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
