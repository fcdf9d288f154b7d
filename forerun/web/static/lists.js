// The run list, the inbox and the health of routes.

import { query, watch } from "./api.js";
import { badge, h, now, row, runLink, sync, table, when } from "./dom.js";
import { answerForm } from "./forms.js";

const STATUSES = ["running", "waiting", "suspended", "stalled", "queued", "failed", "completed", "cancelled"];

function heading(title) {
  document.title = `${title} · Forerun`;
  return h("h1", title);
}

function pager(firstLabel, nextLabel) {
  const [first, next] = [firstLabel, nextLabel].map((label) => h("a.button", { hidden: true }, label));
  const point = (link, href) => Object.assign(link, { hidden: !href, href: href || "#" });
  return {
    node: h("div.bar.pager", first, next),
    show: (...hrefs) => [point(first, hrefs[0]), point(next, hrefs[1])],
  };
}

export function runsView(params, scope) {
  const filter = Object.fromEntries(
    ["q", "status", "parent", "before"].map((name) => [name, params.get(name)]),
  );
  const hash = (before) => `#/runs${query({ ...filter, before })}`;
  const [body, pages] = [h("tbody"), pager("Newest", "Older")];
  const empty = h("p.empty", { hidden: true }, "No run matches.");
  const placeholder = "Start of an id, a workflow's name, or attribute=value";
  const search = h("input", {
    type: "search",
    value: filter.q,
    placeholder,
    ariaLabel: "Search runs",
    oninput: change,
  });
  const options = [h("option", { value: "" }, "Any status"), STATUSES.map((each) => h("option", each))];
  const status = h("select", { ariaLabel: "Status", onchange: change }, options);
  status.value = filter.status ?? "";

  function change() {
    Object.assign(filter, { q: search.value.trim(), status: status.value, before: null });
    history.replaceState(null, "", hash());
    refresh();
  }
  function show({ runs, next }) {
    sync(body, runs, runRow);
    empty.hidden = runs.length > 0;
    pages.show(filter.before && hash(), next && hash(next));
  }
  const refresh = watch(() => `api/runs${query(filter)}`, show, scope);
  const title = heading(filter.parent ? `Children of ${filter.parent}` : "Runs");
  return [title, h("div.bar.filters", search, status), runTable(body), empty, pages.node];
}

export const runTable = (body) => table(["Run", "Workflow", "Status", "Detail", "Started"], body);

export const runRow = (run) =>
  row(
    runLink(run.id),
    run.workflow,
    badge(run.status),
    h("span.clip", { title: run.detail }, run.detail),
    when(run.created_at),
  );

export function inboxView(params, scope) {
  const after = params.get("after");
  const [cards, pages] = [h("div.stack"), pager("Oldest", "Newer")];
  const empty = h("p.empty", { hidden: true }, "No run is waiting for an answer.");
  const card = (wait) =>
    h(
      "article.card.wait.suspension",
      h(
        "div.bar",
        h("h2", runLink(wait.run_id)),
        h("span.quiet", `${wait.workflow} asked `, when(wait.since)),
      ),
      answerForm(wait, () => refresh()),
    );
  function show({ suspensions, next }) {
    sync(cards, suspensions, card);
    empty.hidden = suspensions.length > 0;
    pages.show(after && "#/inbox", next && `#/inbox?after=${next}`);
  }
  const refresh = watch(() => `api/inbox${query({ after, limit: 20 })}`, show, scope);
  return [heading("Inbox"), cards, empty, pages.node];
}

export function routesView(_, scope) {
  const body = h("tbody");
  const empty = h("p.empty", { hidden: true }, "No route has been used.");
  function show({ candidates }) {
    sync(body, candidates, candidateRow);
    empty.hidden = candidates.length > 0;
  }
  watch(() => "api/routes", show, scope);
  return [
    heading("Routes"),
    table(["Route", "Candidate", "State", "Failures", "Last failure", "Back"], body),
    empty,
  ];
}

function candidateRow({ route, key, state, kind_failures, last_failure, open_until, cooldown_until }) {
  const failures = Object.entries(kind_failures).map(([kind, times]) => `${times} ${kind}`);
  const back = Math.max(open_until ?? 0, cooldown_until ?? 0);
  const shown = state === "open" ? h("span.badge.failed", "circuit open") : badge(state);
  return row(
    route,
    key,
    shown,
    failures.join(", "),
    last_failure && when(last_failure),
    back > now() && when(back),
  );
}
