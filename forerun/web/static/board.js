// A list of cards with buttons, in which no card slides under the pointer when another one goes.
//
// New cards join at the end. One that is over leaves a note of its own height, for as long as the pointer is on it
// or below it. A card has `node` and `show(item)`, and may have these:
//
// - `isInUse()`: it stays as it is, although its item has gone.
// - `needsNotice()`: its note stays until it is dismissed.
// - `explain(node, signal)`: says in the note what became of it.
// - `forget()`: its note was dismissed.

import { actionButton } from "./actions.js";
import { h } from "./dom.js";
import { pointer, released } from "./pointer.js";

const TIDY_MS = 500;
const SETTLING_MS = 500;
const HARMLESS_PIXELS = 20; // Less than the distance between two cards' buttons.

export function board(keyOf, makeCard, signal) {
  const node = h("div.stack.board");
  const slots = new Map();
  let wanted = new Map();

  function holdsPointer(part) {
    const { left, right, bottom } = node.getBoundingClientRect();
    const { x, y } = pointer;
    return x >= left && x <= right && y <= bottom && y >= part.getBoundingClientRect().top;
  }

  function leaveNote(key, slot) {
    const { card } = slot;
    const dismiss = () => {
      card.forget?.();
      steadily(() => remove(key));
    };
    const words = h("div.stack", { role: "status" }, "This wait is over.");
    const buttons = card.needsNotice?.() && h("div", actionButton("Dismiss", dismiss));
    slot.note = h(`div.card.wait.${buttons ? "notice" : "over"}`, words, buttons);
    slot.note.style[buttons ? "minHeight" : "height"] = `${card.node.getBoundingClientRect().height}px`;
    card.node.replaceWith(slot.note);
    slot.noting = new AbortController();
    card.explain?.(words, AbortSignal.any([signal, slot.noting.signal]));
  }

  function remove(key) {
    const { card, note, noting } = slots.get(key);
    noting?.abort();
    (note ?? card.node).remove();
    slots.delete(key);
  }

  function tidy() {
    for (const [key, slot] of [...slots].reverse()) {
      if (wanted.has(key) || (!slot.note && slot.card.isInUse?.())) continue;
      if (!slot.card.needsNotice?.() && !holdsPointer(slot.note ?? slot.card.node)) remove(key);
      else if (!slot.note) leaveNote(key, slot);
    }
  }

  /** A finger can't be seen coming, so the buttons of a card that has moved take no click for a moment. */
  function steadily(change) {
    const tops = [...node.children].map((part) => [part, part.offsetTop]);
    change();
    for (const [part] of tops.filter(([part, top]) => Math.abs(part.offsetTop - top) > HARMLESS_PIXELS)) {
      part.classList.add("moved");
      clearTimeout(part.timer);
      part.timer = setTimeout(() => part.classList.remove("moved"), SETTLING_MS);
    }
  }

  function place(key, item) {
    if (!slots.has(key)) {
      slots.set(key, { card: makeCard(item) });
      node.append(slots.get(key).card.node);
    }
    const { card, note, noting } = slots.get(key);
    noting?.abort();
    note?.replaceWith(card.node);
    slots.set(key, { card });
    card.show(item);
  }

  /** Shows no more than `most` items, and returns how many it has left out. */
  function show(items, most = Infinity) {
    wanted = new Map(items.map((item) => [keyOf(item), item]));
    const keys = [...wanted.keys()];
    const known = keys.filter((key) => slots.has(key));
    const shown = [
      ...known,
      ...keys.filter((key) => !slots.has(key)).slice(0, Math.max(most - known.length, 0)),
    ];
    steadily(() => {
      tidy();
      for (const key of shown) place(key, wanted.get(key));
    });
    return keys.length - shown.length;
  }

  const ticker = setInterval(async () => (await released(), steadily(tidy)), TIDY_MS);
  signal.addEventListener("abort", () => clearInterval(ticker));
  return { node, show };
}
