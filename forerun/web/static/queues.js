// Queues and schedules, with the buttons that pause, resume and trigger them.

import { actionButton, confirm, toast } from "./actions.js";
import { freshKey, post, query, watch } from "./api.js";
import { h, update } from "./dom.js";
import { badge, capital, count, heading, pager, runHash, runLink, table, when } from "./parts.js";

const pathOf = (kind, name, action) => `api/${kind}s/${encodeURIComponent(name)}/${action}`;
const state = (paused) => (paused ? badge("paused") : badge("healthy", "active"));

function pauseButton(kind, name, paused, refresh) {
  const action = paused ? "resume" : "pause";
  return actionButton(capital(action), async () => {
    await post(pathOf(kind, name, action));
    toast(`The ${kind} ${name} is ${action}d.`);
    await refresh();
  });
}

function limits({ concurrency, per_key, rate }) {
  const rules = [
    concurrency && `${count(concurrency)} at a time`,
    per_key && `${count(per_key)} for each key`,
    rate && `${count(rate[0])} in ${count(rate[1])} s`,
  ];
  return rules.filter(Boolean).join(", ") || "none";
}

export function queuesView(params, scope) {
  const after = params.get("after");
  const list = h("div");
  const row = (queue) => [
    queue.name,
    queue.name,
    state(queue.paused),
    count(queue.running),
    count(queue.waiting),
    limits(queue),
    pauseButton("queue", queue.name, queue.paused, refresh),
  ];
  function show({ queues, next }) {
    const heads = ["Queue", "State", "Running", "Waiting", "Limits", ""];
    const none = h("p.empty", after ? "There are no more queues." : "No queue is in use.");
    const pages = pager(
      ["First", after && "#/queues"],
      ["Next", next && `#/queues${query({ after: next })}`],
    );
    update(list, queues.length ? table(heads, queues.map(row)) : none, pages);
  }
  const refresh = watch(() => `api/queues${query({ after })}`, show, scope);
  return [heading("Queues"), list];
}

export function schedulesView(_, scope) {
  const list = h("div");
  // A trigger leads away from this view. So one key will do, and a second try after a lost reply starts nothing.
  const key = freshKey();

  async function trigger({ id, workflow }) {
    const question = [
      `Trigger the schedule ${id}?`,
      `It starts one more run of ${workflow} now.`,
      "Start a run",
    ];
    if (!(await confirm(question, scope.signal))) return;
    const run = await post(pathOf("schedule", id, "trigger"), { key });
    toast(`The schedule ${id} has started the run ${run.id}.`);
    if (!scope.signal.aborted) location.hash = runHash(run.id);
  }
  const row = (schedule) => [
    schedule.id,
    schedule.id,
    state(schedule.paused),
    schedule.workflow,
    [h("code", schedule.cron), ` ${schedule.tz}`],
    !schedule.paused && schedule.next_tick && when(Date.parse(schedule.next_tick) / 1000),
    schedule.last_run && runLink(schedule.last_run),
    schedule.skipped > 0 && count(schedule.skipped),
    h(
      "span.bar.buttons",
      pauseButton("schedule", schedule.id, schedule.paused, refresh),
      actionButton("Trigger", () => trigger(schedule)),
    ),
  ];
  function show({ schedules }) {
    const heads = ["Schedule", "State", "Workflow", "Cron", "Next", "Last run", "Skipped", ""];
    update(
      list,
      schedules.length ? table(heads, schedules.map(row)) : h("p.empty", "There are no schedules."),
    );
  }
  const refresh = watch(() => "api/schedules", show, scope);
  return [heading("Schedules"), list];
}
