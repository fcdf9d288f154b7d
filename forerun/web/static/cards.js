// The cards of a board: a question with its answer's form, a hook with its message's, and any other wait.

import { actionButton, toast } from "./actions.js";
import { get, post, runPath, watch } from "./api.js";
import { fill, h, update } from "./dom.js";
import { editor } from "./editor.js";
import { isStoredAs } from "./json.js";
import { capital, facts, failure, runHash, runLink, when } from "./parts.js";
import { brief, described } from "./values.js";

const PENDING = "Its verdict is pending: the run has yet to validate it, and may refuse it.";
const CALL_TURNS = 60;
const ADVICE = {
  stalled: [
    "Its log is intact. Fix the cause and try again, or move it to new code with ",
    "forerun upgrade",
  ],
  engine: ["Start one with ", "forerun up"],
  backlog: ["If this lasts, add nodes, or the Ray resources that it needs."],
  resources: ["Add a node that has them."],
  queue: ["It starts when that queue has room."],
  crashes: ["A step may be ending its process. Look at the actor's log in the Ray dashboard."],
};

function titleOf(wait, ...buttons) {
  const time = wait.due ? ["due ", when(wait.due)] : wait.since && ["since ", when(wait.since)];
  return h("div.bar", h("h3", capital(wait.text)), h("span.quiet", time), h("span.gap"), buttons);
}

/** A question of the inbox names its run, which one on the run's own page needn't. */
const inboxTitle = ({ run_id, workflow, since }) =>
  h("div.bar", h("h2", runLink(run_id)), h("span.quiet", `${workflow} asked `, when(since)));

export function questionCard(wait, refresh) {
  const path = runPath(wait.run_id, ["suspensions", wait.id]);
  const title = h("div");
  const form = editor({ name: `answer ${path}`, schema: wait.schema, label: "Answer", submit });
  const node = h("article.card.wait.suspension", title, described(wait.request), form.node);
  let isAccepted = false;
  let mayBeRefused = Boolean(form.sent());

  async function submit(body) {
    try {
      const { pending } = await post(path, { body });
      mayBeRefused = Boolean(pending);
      isAccepted = form.node.inert = !pending;
      toast(pending ? `Your answer is stored. ${PENDING}` : "Your answer is stored.");
      return isAccepted;
    } finally {
      refresh();
    }
  }

  /** An answer whose verdict was pending has been refused if its question is open again. */
  async function showLateRefusal() {
    mayBeRefused = false;
    const { refusal } = await get(path).catch(() => ((mayBeRefused = true), {}));
    if (refusal && isStoredAs(form.sent(), refusal.answer)) form.refuse(refusal);
  }

  function show(fresh) {
    isAccepted = form.node.inert = false; // After an upgrade, the run may reject an answer and ask again.
    update(title, fresh.workflow ? inboxTitle(fresh) : titleOf(fresh));
    if (mayBeRefused && form.sent() && !form.isSaving()) showLateRefusal();
  }

  function outcome({ status, answer }) {
    const isTaken = ["answered", "pending"].includes(status);
    const isMine = isTaken && form.sent() && isStoredAs(form.sent(), answer);
    if (isMine && status === "answered") return h("p", "Your answer was accepted.");
    if (isMine) return h("p", "Your answer is stored, and awaits the run's verdict.");
    const words = {
      answered: "Someone else answered first, with:",
      pending: "Someone else answered first, and the run has yet to validate it:",
      open: "This question is open again, further up the inbox.",
      left: "The run no longer waits for this answer.",
    }[status];
    const mine = form.draft() && [h("p.fault", "Your answer was not taken:"), h("pre", form.draft())];
    return [h("p", h("strong", words)), isTaken && described(answer), mine];
  }

  function explain(note, signal) {
    const say = (...words) => update(note, wait.workflow && inboxTitle(wait), described(wait.request), words);
    if (isAccepted) return fill(note, "You have answered this.");
    say();
    const report = (error) => error?.status === 404 && say(outcome({ status: "left" }));
    watch(
      () => path,
      (state) => say(outcome(state)),
      { signal, report },
    );
  }
  const needsNotice = () => Boolean(form.draft());
  return { node, show, explain, needsNotice, isInUse: form.isSaving, forget: form.clear };
}

/** Code often closes a hook and opens another of the same name, so the card belongs to the name. */
export function hookCard(run, wait, refresh, signal) {
  const path = runPath(run().id, ["hooks", wait.name]);
  const [title, webhook, verdict] = [h("div"), h("pre"), h("div.verdict", { role: "status" })];
  const [label, submit] = wait.replies ? ["Call", call] : ["Send", send];
  const form = editor({ name: `message ${path}`, schema: wait.schema ?? {}, label, submit });
  const node = h(
    "article.card.wait.hook",
    title,
    form.node,
    verdict,
    h("details", h("summary", "Webhook"), webhook),
  );

  let hasReply = false;

  /** It waits in short turns, so that it holds none of the browser's few connections for long. */
  async function call(body, key) {
    fill(verdict);
    for (let turn = 0; turn < CALL_TURNS && !signal.aborted; turn++) {
      try {
        const { reply } = await post(runPath(run().id, ["calls", wait.name], { timeout: 1 }), { body, key });
        fill(verdict, facts([["Reply", brief(reply)]]));
        hasReply = true;
        await refresh();
        return true;
      } catch (error) {
        if (error.status !== 504) throw error;
        fill(verdict, "Waiting for the reply…");
      }
    }
    fill(verdict);
    throw new Error("There is no reply yet. Call again to wait on, which doesn't send it twice.");
  }

  async function send(body, key) {
    const { pending } = await post(path, { body, key });
    fill(
      verdict,
      Boolean(pending) && `Your message is stored. ${PENDING} A refusal will be in the timeline.`,
    );
    if (!pending) toast("Your message is stored.");
    refresh();
    return true;
  }

  function show(fresh) {
    update(title, titleOf(fresh));
    update(webhook, `POST /hooks/${encodeURIComponent(fresh.token)}`);
  }

  function isInUse() {
    update(
      title,
      titleOf({ text: `the hook ${wait.name} is closed. A message is kept until it opens again` }),
    );
    return (
      form.isSaving() || (!run().ended_at && (Boolean(form.draft()) || node.contains(document.activeElement)))
    );
  }

  function explain(note) {
    const unsent = [h("p.fault", "The run has ended. This was left in the form:"), h("pre", form.draft())];
    fill(
      note,
      form.draft() ? unsent : [`The hook ${wait.name} is closed.`, hasReply && verdict.cloneNode(true)],
    );
  }
  const needsNotice = () => Boolean(form.draft()) || (hasReply && Boolean(run().ended_at));
  return { node, show, explain, isInUse, needsNotice, forget: form.clear };
}

/** The label of the button that ends this wait, if one can. */
export const wakeLabel = ({ kind, name }) =>
  ({ retry: "Retry now", stalled: "Try again", timer: name === "sleep" && "Wake now" })[kind];

/** It ends that wait and no other. Two people who see the same delay have the same key, so it ends once. */
export function wakeButton(runId, wait, refresh) {
  async function wake() {
    await post(runPath(runId, ["wake"], { only: wait.id }), { key: wait.due && `${wait.id}@${wait.due}` });
    toast("The wake request is stored.");
    await refresh();
  }
  return actionButton(wakeLabel(wait), wake, "primary");
}

export function waitView(runId, wait, refresh) {
  const [advice, command] = ADVICE[wait.kind] ?? [];
  const open = [
    wait.kind === "run" && h("a.button", { href: runHash(wait.run_id) }, "Open that run"),
    wait.kind === "queue" && h("a.button", { href: "#/queues" }, "Open the queues"),
  ];
  return h(
    `article.card.wait.${wait.kind}`,
    { key: wait.id ?? wait.kind },
    titleOf(wait, open, wakeLabel(wait) && wakeButton(runId, wait, refresh)),
    advice && h("p", advice, command && h("code", command)),
    wait.error && failure(wait.error),
  );
}

export function waitCard(runId, refresh) {
  const node = h("div");
  return { node, show: (wait) => update(node, waitView(runId, wait, refresh)) };
}
