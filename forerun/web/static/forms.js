// The forms that answer a suspension and send to a hook.

import { post, runPath } from "./api.js";
import { brief, button, capital, facts, fill, h, json, toast } from "./dom.js";
import { formFor } from "./fields.js";

export function answerForm(wait, done) {
  const submit = (body) => post(runPath(wait.run_id, ["suspensions", wait.id]), body);
  return h("div.stack", requestOf(wait.request), valueForm(wait.schema, "Answer", submit, done));
}

export function hookForm(runId, wait, done) {
  // A second try after a lost reply has the same key, so the message is stored once.
  let unconfirmed = {};
  async function submit(body) {
    if (unconfirmed.body !== body)
      unconfirmed = { body, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    const reply = await post(runPath(runId, ["hooks", wait.name]), body, {
      "Idempotency-Key": unconfirmed.key,
    });
    unconfirmed = {};
    return reply;
  }
  return valueForm(wait.schema ?? {}, "Send", submit, done);
}

function requestOf(request) {
  if (request?.constructor !== Object) return h("div", brief(request));
  return facts(Object.entries(request).map(([name, value]) => [capital(name), brief(value)]));
}

function valueForm(schema, label, submit, done) {
  const fields = formFor(schema);
  const raw = h("textarea", { rows: 6, spellcheck: false, ariaLabel: "JSON" });
  const rawPart = h("div.stack", { hidden: true }, raw, h("details", h("summary", "Schema"), json(schema)));
  const refusal = h("div.fault", { role: "alert" });
  const typed = (places) => JSON.stringify(fields.read("$", places), null, 2) ?? "";
  let busy = false;

  const toggle = button("Edit as JSON", () => {
    fields.node.hidden = rawPart.hidden;
    rawPart.hidden = !rawPart.hidden;
    toggle.textContent = rawPart.hidden ? "Edit as JSON" : "Back to the form";
    try {
      if (!rawPart.hidden) raw.value = typed(new Map());
    } catch {
      raw.value = ""; // a field doesn't parse yet
    }
  });

  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    const places = new Map();
    for (const fault of form.querySelectorAll(".fault")) fill(fault);
    busy = true;
    try {
      const body = rawPart.hidden ? typed(places) : raw.value;
      if (!body.trim()) throw new Error("Give a value first.");
      const { pending } = await submit(body);
      const caveat = pending ? " Its verdict is pending: the run has yet to validate it, and may refuse it." : "";
      toast(`Your ${label === "Send" ? "message" : "answer"} is stored.${caveat}`);
      done();
    } catch (error) {
      showRefusal(error, places, refusal);
    }
    busy = false;
  }
  const form = h(
    "form.stack",
    { onsubmit },
    fields.node,
    rawPart,
    refusal,
    h("div.bar", h("button.primary", label), toggle),
  );
  return form;
}

function showRefusal({ message, faults = [] }, places, refusal) {
  refusal.append(h("p", faults.length ? "Refused. The run has not taken it." : message));
  if (!faults.length) return;
  // A plain schema reports a missing field at its object's path, but it belongs beside its own input. So the
  // form's own list of missing fields replaces as many of the server's faults there.
  const left = [...faults];
  for (const [path, { missing, parent }] of places) {
    if (!missing) continue;
    let at = left.findIndex((fault) => fault.path === path);
    if (at < 0) at = left.findIndex((fault) => fault.path === parent);
    if (at >= 0) left[at] = { path, message: "is required" };
  }
  for (const { path, message } of left)
    (places.get(path)?.node ?? refusal).append(h("span", h("code", path), ` ${message}`));
}
