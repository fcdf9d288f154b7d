// One run: why it isn't moving, what to do about that, and what it has done.

import { actionButton, confirm, toast } from "./actions.js";
import { freshKey, get, post, runPath, watch } from "./api.js";
import { board } from "./board.js";
import { hookCard, questionCard, waitCard, waitView, wakeLabel } from "./cards.js";
import { h, update } from "./dom.js";
import {
  badge,
  capital,
  count,
  duration,
  facts,
  failure,
  runHash,
  runLink,
  runsHash,
  runTable,
  section,
  statusLinks,
  when,
} from "./parts.js";
import { streamsPanel } from "./streams.js";
import { timelinePanel } from "./timeline.js";
import { brief, json, stored } from "./values.js";

const [CARDS_SHOWN, OTHER_WAITS_SHOWN] = [20, 5];
const URGENCY = "stalled engine crashes backlog resources queue retry suspension run step timer hook".split(
  " ",
);
const ENDINGS = {
  cancel: "The workflow gets CancelledError, and its clean-up steps still run.",
  kill: "It ends at once. No more of its code runs, not even clean-up.",
  delete: "It is erased for good, and so are its descendants.",
};

export function runView(params, { signal, report }) {
  const id = params.get("id") ?? "";
  document.title = `${id} · Forerun`;
  let run;
  const refresh = () => reread();
  const actions = actionsOn(id, refresh, signal);
  const [head, otherWaits, ending, progress, rest] = ["header", "div.stack", "div", "div", "div"].map(
    (each) => h(each),
  );
  const cards = board(keyOf, makeCard, signal);
  const timeline = timelinePanel(id, refresh, signal);
  const streams = streamsPanel(id, signal);
  const state = statePanel(id, signal);
  const waiting = h("section.waits", h("h2", "Waiting for"), cards.node, otherWaits);
  const page = h(
    "div",
    { hidden: true },
    head,
    waiting,
    ending,
    progress,
    state.node,
    streams.node,
    timeline.node,
    rest,
  );

  function makeCard(wait) {
    if (wait.kind === "suspension") return questionCard(wait, refresh);
    return wait.kind === "hook" ? hookCard(() => run, wait, refresh, signal) : waitCard(id, refresh);
  }

  function showWaits() {
    const urgent = run.waits.toSorted((a, b) => URGENCY.indexOf(a.kind) - URGENCY.indexOf(b.kind));
    // Those that come and go by themselves are last, where they push no button around.
    const { steady = [], passing = [] } = Object.groupBy(urgent, (wait) =>
      isSteady(wait) ? "steady" : "passing",
    );
    const more = cards.show(steady, CARDS_SHOWN) + Math.max(passing.length - OTHER_WAITS_SHOWN, 0);
    const shown = passing.slice(0, OTHER_WAITS_SHOWN).map((wait) => waitView(id, wait, refresh));
    update(otherWaits, shown, more > 0 && h("p.quiet", `And ${count(more)} more.`));
    waiting.classList.toggle("none", !urgent.length);
  }

  function show(fresh) {
    run = fresh;
    page.hidden = false;
    update(head, header(run, actions));
    showWaits();
    update(
      ending,
      outcome(run, actions),
      unreadMessages(run),
      run.forks.length > 0 && section("Forks", runTable(run.forks)),
    );
    update(
      progress,
      run.maps.length > 0 && section("Maps", h("div.card.padded.stack", run.maps.map(mapProgress))),
    );
    timeline.show(run);
    streams.show(run);
    state.refresh();
    update(rest, children(run), h("div.columns", argumentsOf(run), details(run)));
  }

  function showTrouble(error) {
    if (error?.status === 404) page.hidden = true;
    report(error);
  }
  const reread = watch(() => runPath(id, [], { spans: timeline.wanted() }), show, {
    signal,
    report: showTrouble,
  });
  return page;
}

const isSteady = (wait) => ["suspension", "hook"].includes(wait.kind) || wakeLabel(wait) || wait.error;
// A step keeps its card from try to try, although only the id of its delay names its log, after an @.
const keyOf = (wait) =>
  wait.kind === "hook" ? JSON.stringify([wait.name, wait.schema, wait.replies]) : wait.id.split("@")[0];

function actionsOn(id, refresh, signal) {
  const forkKey = freshKey();
  const goTo = (hash) => signal.aborted || (location.hash = hash);

  async function end(action) {
    const verb = capital(action);
    if (!(await confirm([`${verb} the run ${id}?`, ENDINGS[action], `${verb} run`], signal))) return;
    await post(runPath(id, [action]));
    toast(action === "delete" ? `The run ${id} is deleted.` : `The request to ${action} ${id} is stored.`);
    if (action === "delete") goTo("#/runs");
    else await refresh();
  }

  /** Resolves to the reply, or to null if the person won't force it. */
  async function repair(action, key) {
    try {
      return await post(runPath(id, [action]), { key });
    } catch (error) {
      if (error.status !== 409 || signal.aborted) throw error;
      const question = [
        `${capital(action)} the run ${id} all the same?`,
        capital(error.message),
        `Force the ${action}`,
      ];
      return (await confirm(question, signal)) ? post(runPath(id, [action], { force: true }), { key }) : null;
    }
  }

  /** Everyone who sees the same failure has the same key, so it is retried once. */
  async function retry({ ended_at }) {
    if (await repair("retry", `ended at ${ended_at}`)) toast(`The request to retry ${id} is stored.`);
    await refresh();
  }

  async function fork() {
    const made = await repair("fork", forkKey);
    if (!made) return;
    toast(`The run ${id} is forked as ${made.id}.`);
    goTo(runHash(made.id));
  }
  return { end, retry, fork };
}

function header(run, actions) {
  const ending = (action, kind) => actionButton(capital(action), () => actions.end(action), kind);
  const controls = run.ended_at ? ending("delete", "danger") : [ending("cancel"), ending("kill", "danger")];
  const tag = (text) => h("a.tag", { key: text, href: runsHash({ q: text }) }, text);
  const about = [
    h("a.quiet", { href: runsHash({ workflow: run.workflow }) }, run.workflow),
    h("span", "started ", when(run.created_at)),
    run.ended_at && h("span.lasted", `took ${duration(run.ended_at - run.created_at)}`),
    run.parent && h("span.parent", "child of ", runLink(run.parent)),
    run.forked_from && h("span.source", "fork of ", runLink(run.forked_from)),
    Object.entries(run.attributes).map((pair) => tag(pair.join("="))),
  ];
  const state = [badge(run.status), run.cancelling && badge("cancelling")];
  return [
    h("div.bar", h("h1.id", run.id), state, h("span.gap"), h("span.bar", controls)),
    h("div.bar.about", about),
  ];
}

function outcome(run, actions) {
  if (!run.ended_at) return null;
  if (run.status === "completed")
    return section("Result", h("div.card.padded", stored(run.id, run.result, json)));
  const repairs = h(
    "div.bar",
    actionButton("Retry", () => actions.retry(run), "primary"),
    actionButton("Fork", actions.fork),
    h(
      "span.quiet",
      "Each runs only what failed or never ran. A fork is a new run, with new idempotency keys.",
    ),
  );
  if (!run.error)
    return h("section", h("div.card.wait", h("p", `It was ${run.detail || "cancelled"}.`), repairs));
  const causes = run.caused_by.map(({ id, workflow, status, detail }) =>
    h("p.cause", "Caused by ", runLink(id), ` (${workflow}) `, badge(status), h("span.clip.quiet", detail)),
  );
  return section("Error", h("div.card.wait.stalled", causes, failure(run.error, true), repairs));
}

function unreadMessages({ id, unread, unread_count }) {
  if (!unread_count) return null;
  const more = unread_count - unread.length;
  return section(
    `Unread messages (${count(unread_count)})`,
    h("div.card.padded", facts(unread.map(({ name, value }) => [name, stored(id, value)]))),
    more > 0 && h("p.quiet", `And ${count(more)} more.`),
  );
}

/** A state is no part of the run's view, and is read whenever that changes. */
function statePanel(id, signal) {
  const node = h("div");
  let turn = 0;
  async function refresh() {
    const mine = ++turn;
    const shown = await get(runPath(id, ["state"]), signal).then(
      ({ state }) => state !== null && json(state),
      (error) => h("p.fault", capital(error.message)),
    );
    if (mine === turn) update(node, shown && section("State", h("div.card.padded", shown)));
  }
  return { node, refresh };
}

function mapProgress({ id, name, status, total, done, failed, running }) {
  const numbers = [
    total === null ? `${count(done)} done` : `${count(done)} of ${count(total)} done`,
    failed > 0 && h("span.fault", `, ${count(failed)} failed`),
    running > 0 && `, ${count(running)} running`,
  ];
  const parts = Object.entries({ completed: done, failed, running }).filter(([, number]) => number);
  const about = { role: "progressbar", ariaLabel: name, ariaValueNow: done + failed, ariaValueMax: total };
  const part = ([kind, number]) => h(`i.${kind}`, { style: `width: ${(100 * number) / total}%` });
  const title = h("div.bar", h("strong", name), badge(status), h("span.gap"), h("span.quiet", numbers));
  return h("div.map", { key: id }, title, total > 0 && h("div.progress", about, parts.map(part)));
}

function children({ id, children, child_count, child_statuses }) {
  if (!child_count) return null;
  const all = h("h2", h("a", { href: runsHash({ parent: id }) }, `Children (${count(child_count)})`));
  return h(
    "section",
    h("div.bar.tools", all, statusLinks(child_statuses, { parent: id })),
    runTable(children),
  );
}

function argumentsOf(run) {
  function list(value) {
    if (typeof value === "string") return brief(value); // It says why they can't be read.
    const [args, kwargs] = Array.isArray(value) ? value : [value.args, value.kwargs];
    const all = [...args.map((each, index) => [`${index + 1}`, each]), ...Object.entries(kwargs)];
    return all.length ? facts(all.map(([name, each]) => [name, brief(each)])) : h("span.quiet", "None");
  }
  return section("Arguments", h("div.card.padded", stored(run.id, run.arguments, list)));
}

function details(run) {
  const pairs = [
    ["Code version", h("a", { href: runsHash({ version: run.version }) }, run.version)],
    ["Queue", run.queue],
    ["Actor", run.holder],
    ["Retries", run.retries || null],
    ["Log", run.continued ? "continued as new" : null],
  ];
  return section("Details", h("div.card.padded", facts(pairs)));
}
