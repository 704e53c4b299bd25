// Building and updating the document. Text only ever becomes text nodes and attribute values.
// The page's scripts are joined into one module, in the order in which page.py lists them.

const $ = (id) => document.getElementById(id);
const SVG_TAGS = new Set(["svg", "path", "polyline", "polygon"]);
// Control characters, and the marks that reorder the text around them.
const UNPRINTABLE = /[\u0000-\u0008\u000b-\u001f\u007f-\u009f\u202a-\u202e\u2066-\u2069]/g;
const LONGEST_TEXT = 2000;

function printable(value) {
  const text = String(value);
  const shown = text.length > LONGEST_TEXT ? `${text.slice(0, LONGEST_TEXT)}…` : text;
  return shown.replace(UNPRINTABLE, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** h("p.muted", {title: "..."}, children...). Attributes named like `--size` are CSS variables. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) continue;
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of rest.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(printable(child));
  }
  return element;
}

/** Makes `parent` hold these, keeping what elements it can, and so the focus and the selection. */
function show(parent, ...children) {
  const focused = document.activeElement;
  reconcile(parent, h("div", ...children));
  if (focused === document.activeElement) return;
  const heir = focused?.isConnected ? focused : parent.closest("[tabindex], dialog");
  heir?.focus({ preventScroll: true });
}

function reconcile(parent, model) {
  const identity = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node, index) => [identity(node, index), node]));
  const wanted = [...model.childNodes].map((node, index) => {
    const kept = old.get(identity(node, index));
    old.delete(identity(node, index));
    return kept ? update(kept, node) : node;
  });
  const staying = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!staying.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style")
      node.style.cssText = value; // the policy forbids the attribute
    else node.setAttribute(name, value);
  }
  reconcile(node, model);
  return node;
}

/** The attributes of a control that runs one of main.js's `actions`. */
const does = (action, value = "") => ({ "data-action": action, "data-value": value });
const glyph = (path, kind = "") =>
  h(`svg.${kind}`, { viewBox: "0 0 16 16", "aria-hidden": true }, h("path", { d: path }));
const chevron = () => glyph("M6 3l5 5-5 5", "chevron");
const chip = (text, tone = "muted") => h(`span.chip.${tone}`, text);

/** `parts` are [class, amount]. They are laid end to end, and cut off at `whole`. */
function bar(whole, parts, mark = 0) {
  const size = (amount) => ({ "--size": `${whole ? ((100 * amount) / whole).toFixed(2) : 0}%` });
  let left = whole;
  const pieces = parts.map(([kind, amount]) => {
    const shown = Math.max(0, Math.min(amount, left));
    left -= shown;
    return h(`i.${kind}`, size(shown));
  });
  const tick = mark > 0 && h("i.mark", size(Math.min(mark, whole)));
  return h("div.bar", { "aria-hidden": true }, pieces, tick);
}
