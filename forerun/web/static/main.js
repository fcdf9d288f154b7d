// Chooses the view from the URL's fragment, and shows the state of the engine and of the connection.

import { signIn, watch } from "./api.js";
import { fill, h, setClock, sync } from "./dom.js";
import { inboxView, routesView, runsView } from "./lists.js";
import { runView } from "./run.js";

const VIEWS = { "/runs": runsView, "/run": runView, "/inbox": inboxView, "/routes": routesView };
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let leaving = new AbortController();

function navigate() {
  if (location.hash.startsWith("#token=")) {
    signIn(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/runs");
  }
  const [path, search] = location.hash.slice(1).split("?");
  const view = VIEWS[path] ?? runsView;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = VIEWS[link.hash.slice(1)] === (view === runView ? runsView : view) ? "page" : null;
  }
  leaving.abort();
  leaving = new AbortController();
  const scope = { signal: leaving.signal, report };
  fill(main, view(new URLSearchParams(search), scope));
  main.focus();
  scrollTo(0, 0);
  watch(() => "api/engine", showEngine, { ...scope, report: () => {} });
}

function report(error) {
  if (error?.status === 401) return askForToken();
  const trouble = byId("trouble");
  const text =
    error instanceof TypeError ? "The server can't be reached, so this may be out of date." : error?.message;
  trouble.hidden = !error;
  if (error && trouble.textContent !== text) trouble.textContent = text;
}

function showEngine({ engine, now }) {
  setClock(now);
  byId("no-engine").hidden = Boolean(engine);
  sync(byId("engine"), [engine], () => {
    const href = engine?.dashboard;
    const link =
      /^https?:\/\//.test(href) && h("a", { href, target: "_blank", rel: "noreferrer" }, "Ray dashboard");
    return h(
      "span.bar",
      link,
      engine ? h("span.badge.healthy", "engine live") : h("span.badge.waiting", "no engine"),
    );
  });
}

function askForToken() {
  leaving.abort();
  const input = h("input", {
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    autocomplete: "off",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(input.value.trim());
    navigate();
  };
  const help = h(
    "p",
    "This server needs its token. ",
    h("code", "forerun serve"),
    " prints it when it starts.",
  );
  const field = h("label.field", h("span", "Token"), input);
  fill(
    main,
    h("form.card.sign-in", { onsubmit }, h("h1", "Sign in"), help, field, h("button.primary", "Sign in")),
  );
  input.focus();
}

addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});
navigate();
