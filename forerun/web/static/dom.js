// Builds and updates elements. Strings only ever become text nodes, and nothing is parsed as HTML.

import { isObject } from "./json.js";

/** `h("p.note", {title: "x"}, "text", child)`. Children that are null or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  node.given = isObject(rest[0]) ? rest.shift() : {};
  return fill(Object.assign(node, node.given), rest);
}

const nodesOf = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : new Text(child)));

export function fill(node, ...children) {
  node.replaceChildren(...nodesOf(children));
  return node;
}

const identity = (node) => `${node.nodeName} ${node.key ?? node.className}`;

/**
 * As `fill`, but it changes the nodes that are there, so that focus, selections and open details outlast it.
 * An old node stands for a new one with the same tag and `key`, or else class. A `sealed` one is left as it is.
 */
export function update(parent, ...children) {
  const old = Map.groupBy(parent.childNodes, identity);
  const nodes = nodesOf(children).map((fresh) => patch(old.get(identity(fresh))?.shift(), fresh));
  for (const node of [...old.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  return parent;
}

function patch(old, fresh) {
  if (!old) return fresh;
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  if (old.sealed) return old;
  if (old.className !== fresh.className) old.className = fresh.className;
  for (const name of Object.keys({ ...old.given, ...fresh.given }))
    if (old.given[name] !== fresh.given[name]) old[name] = fresh.given[name] ?? fresh[name];
  old.given = fresh.given;
  return update(old, [...fresh.childNodes]);
}
