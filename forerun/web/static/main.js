// Chooses the view from the URL's fragment, and shows the state of the engine and of the connection.

import { hasToken, signIn, watch } from "./api.js";
import { fill, h, update } from "./dom.js";
import { inboxView, routesView, runsView } from "./lists.js";
import { badge, capital, heading, setClock } from "./parts.js";
import { queuesView, schedulesView } from "./queues.js";
import { runView } from "./run.js";

const VIEWS = {
  "/runs": runsView,
  "/run": runView,
  "/inbox": inboxView,
  "/queues": queuesView,
  "/schedules": schedulesView,
  "/routes": routesView,
};
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let leaving = new AbortController();

/** Stops the view that is shown, and takes down what it said. */
function leave() {
  leaving.abort();
  leaving = new AbortController();
  report(null);
  return leaving.signal;
}

function navigate(event) {
  if (location.hash.startsWith("#token=")) {
    signIn(location.hash.slice("#token=".length));
    // A new link that is pasted over a view leads back to that view.
    history.replaceState(null, "", (event?.oldURL && new URL(event.oldURL).hash) || "#/runs");
  }
  const [, path, search] = /^#?([^?]*)(.*)/.exec(location.hash);
  const view = Object.hasOwn(VIEWS, path) ? VIEWS[path] : runsView;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = VIEWS[link.hash.slice(1)] === (view === runView ? runsView : view) ? "page" : null;
  }
  const signal = leave();
  fill(main, view(new URLSearchParams(search), { signal, report }));
  main.focus();
  scrollTo(0, 0);
  watch(() => "api/engine", showEngine, { signal, report: (error) => error && showEngine(null) });
}

function report(error) {
  byId("trouble").hidden = !error;
  update(byId("trouble"), error && capital(error.message));
}

/** `state` is null while the server doesn't say. */
function showEngine(state) {
  if (state) setClock(state.now);
  byId("no-engine").hidden = !state || Boolean(state.engine);
  const href = state?.engine?.dashboard;
  const link =
    /^https?:\/\//.test(href) && h("a", { href, target: "_blank", rel: "noreferrer" }, "Ray dashboard");
  const known = state?.engine ? badge("healthy", "engine live") : badge("waiting", "no engine");
  update(byId("engine"), link, state ? known : badge("unknown", "not connected"));
}

function askForToken() {
  if (main.querySelector(".sign-in")) return;
  const signal = leave();
  showEngine(null);
  addEventListener("storage", navigate, { signal }); // Another tab has signed in.
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(input.value.trim().replace(/^.*#token=/, ""));
    navigate();
  };
  const help = h(
    "p",
    "This server needs its token. ",
    h("code", "forerun serve"),
    " prints it when it starts.",
  );
  const wrong =
    "That token is wrong. The server makes a new one each time it starts, unless it is given one.";
  const refusal = hasToken() && h("p.fault", { role: "alert" }, wrong);
  const field = h("label.field", h("span", "Token"), input);
  const submit = h("button.primary", "Sign in");
  fill(main, h("form.card.sign-in", { onsubmit }, heading("Sign in"), help, field, refusal, submit));
  input.focus();
}

addEventListener("unauthorised", askForToken);
addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});
navigate();
