// Buttons that change something, the question that comes before, and the word on how it went.

import { fill, h } from "./dom.js";
import { button, capital } from "./parts.js";

const TOAST_MS = 5000;

/** The second click of a double click, which may have landed on something that the first one brought up. */
export const isRepeat = (event) => event.detail > 1;

/** It ignores clicks until `act` has ended, and shows what that throws. */
export function actionButton(label, act, kind) {
  async function onclick(event) {
    const node = event.currentTarget;
    if (isRepeat(event) || node.ariaDisabled) return;
    node.ariaDisabled = "true"; // `disabled` would take the focus away.
    try {
      await act();
    } catch (error) {
      if (error.status !== 401) complain(`${label}: ${error.message}`);
    }
    node.ariaDisabled = null;
  }
  return button(label, onclick, kind);
}

export function toast(text) {
  const node = fill(document.getElementById("toast"), text);
  clearTimeout(node.timer);
  node.timer = setTimeout(() => fill(node), TOAST_MS);
}

/** Unlike a toast, it stays until it is dismissed or something else is done. */
function complain(text) {
  const node = document.getElementById("toast");
  clearTimeout(node.timer);
  fill(
    node,
    h("span", capital(text)),
    button("Dismiss", () => fill(node)),
  );
}

/** Resolves to whether the person agreed. It is withdrawn when `signal` says that they have left the view. */
export function confirm([question, consequence, label], signal) {
  if (signal.aborted) return false;
  const choice = (text, value, kind) => button(text, (event) => isRepeat(event) || dialog.close(value), kind);
  const choices = h("div.bar", choice("Leave it", ""), choice(label, "yes", "danger"));
  const dialog = h("dialog", { ariaLabel: question }, h("h2", question), h("p", consequence), choices);
  document.body.append(dialog);
  dialog.showModal();
  signal.addEventListener("abort", () => dialog.close(""));
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
