// One run: why it isn't moving, what to do about that, and what it has done.

import { post, query, runPath, watch } from "./api.js";
import {
  badge,
  brief,
  button,
  capital,
  confirm,
  count,
  duration,
  facts,
  failure,
  h,
  json,
  runHash,
  runLink,
  sync,
  toast,
  when,
} from "./dom.js";
import { answerForm, hookForm } from "./forms.js";
import { runRow, runTable } from "./lists.js";
import { streamPanel } from "./streams.js";
import { timelinePanel } from "./timeline.js";

const WAITS_SHOWN = 20;
const URGENCY = [
  "stalled",
  "engine",
  "crashes",
  "backlog",
  "resources",
  "queue",
  "retry",
  "suspension",
  "run",
  "step",
  "timer",
  "hook",
];
const ADVICE = {
  stalled: [
    "Its log is intact. Fix the cause and try again, or move it to new code with ",
    "forerun upgrade",
  ],
  engine: ["Start one with ", "forerun up"],
  backlog: ["If this lasts, add nodes, or the Ray resources that it needs."],
  resources: ["Add a node that has them."],
  queue: ["It starts when earlier runs of that queue make room."],
  crashes: ["A step may be ending its process. Look at the actor's log in the Ray dashboard."],
};
const ENDINGS = {
  cancel: [
    "Cancel this run?",
    "The workflow gets CancelledError, and its clean-up steps still run.",
    "Cancel run",
  ],
  kill: ["Kill this run?", "It ends at once. No more of its code runs, not even clean-up.", "Kill run"],
  delete: ["Delete this run?", "It is erased for good, and so are its descendants.", "Delete run"],
};
const REPAIRS = { retry: "Retry", fork: "Fork" };

export function runView(params, scope) {
  const id = params.get("id") ?? "";
  document.title = `${id} · Forerun`;
  const [head, ending, waits, streams, values] = ["div", "div", "div.stack", "div.stack", "div.columns"].map(
    (each) => h(each),
  );
  const [forks, children, allChildren, moreWaits] = [
    h("tbody"),
    h("tbody"),
    h("a", { href: `#/runs${query({ parent: id })}` }),
    h("p.quiet"),
  ];
  const timeline = timelinePanel(() => refresh());
  const section = (title, ...parts) => h("section", { hidden: true }, h("h2", title), parts);
  const [forked, waiting, family, streaming] = [
    section("Forks", runTable(forks)),
    section("Waiting for", waits, moreWaits),
    section(allChildren, runTable(children)),
    section("Streams", streams),
  ];
  const parts = [head, ending, forked, waiting, timeline.node, streaming, family, values];
  const page = h("div", { hidden: true }, parts);
  let whole = false;

  async function act(action, force = null) {
    if (ENDINGS[action] && !(await confirm(...ENDINGS[action]))) return;
    try {
      const made = await post(runPath(id, [action], { force }));
      if (action === "delete") return (toast("The run is deleted."), (location.hash = "#/runs"));
      toast(`The ${action} request is stored.`);
      if (action === "fork") location.hash = runHash(made.id);
    } catch (error) {
      const canForce = error.status === 409 && !force && REPAIRS[action];
      if (!canForce) toast(error.message);
      else if (await confirm(`${REPAIRS[action]} all the same?`, capital(error.message), `Force the ${action}`))
        return act(action, true);
    }
    refresh();
  }
  const loadWhole = () => ((whole = true), refresh());

  function show(run) {
    const { workflow, status, cancelling, created_at, ended_at, attributes, parent, forked_from } = run;
    const heading = { id, workflow, status, cancelling, created_at, ended_at, attributes, parent, forked_from };
    const urgent = run.waits.toSorted((a, b) => URGENCY.indexOf(a.kind) - URGENCY.indexOf(b.kind));
    sync(head, [heading], (each) => header(each, act));
    sync(ending, ended_at ? [ended_at] : [], () => h("div", outcome(run, act), unreadMessages(run)));
    sync(forks, run.forks, runRow);
    sync(waits, urgent.slice(0, WAITS_SHOWN), (wait) => waitCard(id, wait, act, refresh));
    sync(children, run.children, runRow);
    sync(streams, Object.keys(run.streams), (name) => streamPanel(id, name, run.streams[name], scope.signal));
    sync(values, valuesOf(run), ([title, value]) => valueCard(title, value, whole ? null : loadWhole));
    moreWaits.textContent =
      urgent.length > WAITS_SHOWN ? `And ${count(urgent.length - WAITS_SHOWN)} more.` : "";
    allChildren.textContent = `Children (${count(run.child_count)})`;
    timeline.show(run);
    waiting.hidden = !urgent.length;
    forked.hidden = !run.forks.length;
    family.hidden = !run.child_count;
    streaming.hidden = !streams.firstChild;
    page.hidden = false;
  }
  const refresh = watch(() => runPath(id, [], { spans: timeline.wanted(), whole }), show, scope);
  return page;
}

function header(run, act) {
  const controls = run.ended_at
    ? [button("Delete", () => act("delete"), "danger")]
    : [button("Cancel", () => act("cancel")), button("Kill", () => act("kill"), "danger")];
  const about = [
    h("span", run.workflow),
    h("span", "started ", when(run.created_at)),
    run.ended_at && h("span", `took ${duration(run.ended_at - run.created_at)}`),
    run.parent && h("span", "child of ", runLink(run.parent)),
    run.forked_from && h("span", "fork of ", runLink(run.forked_from)),
    Object.entries(run.attributes).map((pair) =>
      h("a.tag", { href: `#/runs${query({ q: pair.join("=") })}` }, pair.join("=")),
    ),
  ];
  const title = h(
    "div.bar",
    h("h1.id", run.id),
    badge(run.status),
    run.cancelling && badge("cancelling"),
    h("span.gap"),
    controls,
  );
  return h("header", title, h("div.bar.about", about));
}

function outcome(run, act) {
  if (run.status === "completed") return null;
  const repairs = h(
    "div.bar",
    button("Retry", () => act("retry"), "primary"),
    button("Fork", () => act("fork")),
    h("span.quiet", "Each runs only what failed or never ran. A fork is a new run, with new idempotency keys."),
  );
  if (!run.error)
    return h("section", h("div.card.wait", h("p", `It was ${run.detail || "cancelled"}.`), repairs));
  return h("section", h("h2", "Error"), h("div.card.wait.stalled", failure(run.error, true), repairs));
}

function unreadMessages({ unread, unread_count }) {
  const more = unread_count - unread.length;
  return h(
    "section",
    { hidden: !unread_count },
    h("h2", `Unread messages (${count(unread_count)})`),
    h("div.card.padded", facts(unread.map(({ name, value }) => [name, brief(value)]))),
    more > 0 && h("p.quiet", `And ${count(more)} more.`),
  );
}

function waitCard(runId, wait, act, done) {
  const wake = { retry: "Retry now", stalled: "Try again", timer: wait.name === "sleep" && "Wake now" }[
    wait.kind
  ];
  const [advice, command] = ADVICE[wait.kind] ?? [];
  const title = h("h3", capital(wait.text));
  const times = h(
    "span.quiet",
    wait.due ? ["due ", when(wait.due)] : wait.since && ["since ", when(wait.since)],
  );
  const open = wait.kind === "run" && h("a.button", { href: runHash(wait.run_id) }, "Open that run");
  const everySleep = "Ends all of this run's sleeps and retry delays";
  return h(
    `article.card.wait.${wait.kind}`,
    h(
      "div.bar",
      title,
      times,
      h("span.gap"),
      open,
      wake &&
        Object.assign(
          button(wake, () => act("wake"), "primary"),
          { title: everySleep },
        ),
    ),
    advice && h("p", advice, command && h("code", command)),
    wait.error && failure(wait.error),
    wait.kind === "suspension" && answerForm(wait, done),
    wait.kind === "hook" && [
      hookForm(runId, wait, done),
      h("details", h("summary", "Webhook"), h("pre", `POST /hooks/${encodeURIComponent(wait.token)}`)),
    ],
  );
}

function valuesOf(run) {
  const details = [
    ["Code version", run.version],
    ["Queue", run.queue],
    ["Actor", run.holder],
    ["Retries", run.retries || null],
    ["Log", run.continued ? "continued as new" : null],
  ];
  return [
    ...(run.status === "completed" ? [["Result", run.result]] : []),
    ["Arguments", run.arguments],
    ["Details", details],
  ];
}

function valueCard(title, value, loadWhole) {
  let shown;
  if (title === "Details") shown = facts(value);
  else if (value?.large_value && loadWhole) shown = button("Load this large value", loadWhole);
  else if (title === "Arguments" && value.args) shown = argumentList(value);
  else shown = json(value);
  return h("section", h("h2", title), h("div.card.padded", shown));
}

function argumentList({ args, kwargs }) {
  const all = [...args.map((value, index) => [`${index + 1}`, value]), ...Object.entries(kwargs)];
  return all.length ? facts(all.map(([name, value]) => [name, brief(value)])) : h("span.quiet", "None");
}
