// What the views share. Each view is a function of `view`, of `place` and of what the filter found.

const FIRST_ROWS = { queues: 200, table: 50, section: 12 };
const KEPT_END = 9;
/** How many rows of each list the reader has asked for. */
const limits = new Map();

const head = (title, note, ...more) => h("div.head", h("h2", title), h("p.clip", note), more);
const empty = (text) => h("p.empty", place.q ? `Nothing here matches “${place.q}”.` : text);
const key = (kind, text) => h("span", h(`i.${kind}`), text);
const panel = (id, label, ...children) =>
  h("section.panel", { id, "data-key": id, tabindex: -1, "aria-label": label }, children);
const joined = (items, between) => items.filter(Boolean).map((each, n) => [n > 0 && between, each]);

/** If it is too long it loses its middle, since jobs differ at the ends of their names. */
function fullName(name) {
  const [namespace, own] = name.includes("/") ? splitName(name) : ["", name];
  const letters = [...own];
  const [start, end] = [letters.slice(0, -KEPT_END).join(""), letters.slice(-KEPT_END).join("")];
  return h(
    "span.name",
    { title: printable(name) },
    namespace && h("span.clip.muted", `${namespace}/`),
    h("b.clip", start),
    h("b", end),
  );
}

const jobLink = (name, id = name) => h("a", { ...toJob(id), "data-row": "" }, fullName(name));
const nodeLink = (name) => h("a.link", toNode(name), name);

/** The first few, and how many more. */
function few(items, write = (item) => item, most = 2) {
  const left = items.length - most;
  return [joined(items.slice(0, most).map(write), ", "), left > 0 && ` and ${count(left)} more`];
}

/** The first rows, and a way to get more. */
function paged(list, rows, first = FIRST_ROWS.table) {
  const shown = rows.slice(0, limits.get(list) ?? first);
  const left = rows.length - shown.length;
  const more = { ...does("more", list), "data-shown": shown.length };
  return [shown, left > 0 && h("p.more", h("button.link", more, `Show more (${count(left)})`))];
}

/** `choices` are [value, label], of which the address holds one under `name`. */
function segments(name, choices, chosen = place[name]) {
  const choice = ([value, ...label]) =>
    h("a", { ...to({ [name]: value }), "aria-current": value === chosen || undefined }, label);
  return h("div.segments", choices.map(choice));
}

/** The resource to show where there is room for one. */
const mainResource = () => place.resource || resourcesOf(view)[0] || "cpu";

/** The chosen resource, or the scarcest that these amounts have. */
function mainAmount(amounts) {
  const all = [...resourcesOf(view), ...Object.keys(amounts)].filter((name) => name !== "pods");
  const name = place.resource || all.find((each) => amountIn(amounts, each));
  return name && amountIn(amounts, name) ? quantity(name, amounts[name]) : "–";
}

function amountsOf(amounts) {
  const names = resourcesOf(view).filter((name) => name !== "pods" && amountIn(amounts, name));
  return names.slice(0, 3).map((name) => quantity(name, amounts[name]));
}

/**
 * A column has a `title` and a `cell`. With a `value` it sorts, and the address holds its title,
 * after a minus for the other way round. Numbers start with the largest, unless it is `rising`.
 */
function table(list, allColumns, items, keyOf, first) {
  const columns = allColumns.filter(Boolean);
  const reversed = place.sort.startsWith("-");
  const sorted = columns.find((c) => c.value && lower(c.title) === place.sort.slice(+reversed));
  let falling = false;
  if (sorted && items.length) {
    const keyed = items.map((item) => [sorted.value(item), item]);
    const numeric = typeof keyed[0][0] === "number";
    falling = (numeric && !sorted.rising) !== reversed;
    const compare = numeric ? (a, b) => (a > b) - (a < b) : byName;
    keyed.sort(([a], [b]) => (falling ? compare(b, a) : compare(a, b)));
    items = keyed.map(([, item]) => item);
  }
  const [rows, more] = paged(list, items, first);
  const heading = (column) => {
    const sort = `${column === sorted && !reversed ? "-" : ""}${lower(column.title)}`;
    const order = column === sorted ? (falling ? "descending" : "ascending") : undefined;
    const title = column.value ? h("a", to({ sort }), column.title) : column.title;
    return h(`th.${column.kind ?? ""}`, { scope: "col", "aria-sort": order }, title);
  };
  const cell = (item, column) => h(`td.${column.kind ?? ""}`, (column.cell ?? column.value)(item));
  const row = (item) =>
    h(
      "tr",
      { "data-key": keyOf(item) },
      columns.map((column) => cell(item, column)),
    );
  const body = h("tbody", rows.map(row));
  return [h("div.scroll", h("table", h("thead", h("tr", columns.map(heading))), body)), more];
}

const jobColumn = {
  title: "Job",
  kind: "title",
  value: (job) => job.name,
  cell: (job) => jobLink(job.name, job.id),
};
const queueColumn = () =>
  view.has_queues && { title: "Queue", kind: "clip.minor", value: (job) => job.queue };

function facts(pairs) {
  const given = pairs.filter(([, value]) => value && value.length !== 0);
  return h(
    "dl.facts",
    given.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}
