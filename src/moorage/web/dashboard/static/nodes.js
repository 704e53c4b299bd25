// What surrounds the heat map, and which nodes match the filter.

function nodesMatching({ nodes }, ui, jobs) {
  if (!ui.text) return null;
  const lit = new Set(jobs.flatMap((job) => job.nodes));
  nodes.names.forEach((name, node) => mentions(ui, name) && lit.add(node));
  for (const [label, { values, of }] of Object.entries(nodes.labels)) {
    const exact = ui.text.includes("=");
    const hits = values.map((value) => mentions(ui, exact ? `${label}=${value}` : value));
    of.forEach((value, node) => hits[value] && lit.add(node));
  }
  return lit;
}

function nodesHead({ nodes }, ui, label, lit) {
  const option = (value, text, chosen) =>
    h("option", { value, selected: value === chosen ? "" : undefined }, text);
  const labels = Object.keys(nodes.labels);
  const short = (name) =>
    labels.filter((each) => each.endsWith(`/${name.split("/").pop()}`)).length > 1
      ? name
      : name.split("/").pop();
  const size = lit
    ? `${count(lit.size)} of ${count(nodes.names.length)} match`
    : count(nodes.names.length);
  const wide = {
    "aria-pressed": ui.wide,
    "aria-label": "Enlarge the map",
    title: "Enlarge the map (m)",
  };
  return [
    h("h2", "Nodes"),
    h(
      "p.clip",
      `${size} · by ${ui.resource ? nameOf(ui.resource) : "the fullest resource of each"}`,
    ),
    h(
      "label",
      { hidden: labels.length ? undefined : "" },
      "Group ",
      h(
        "select",
        { "data-choice": "label", "data-key": labels.join() },
        option("", "none", label),
        labels.map((each) => option(each, short(each), label)),
      ),
    ),
    h(
      "label",
      "Sort ",
      h(
        "select",
        { "data-choice": "order" },
        option("name", "name", ui.order),
        option("load", "fullest", ui.order),
      ),
    ),
    h(
      "button.icon",
      { ...does("wide"), ...wide },
      glyph("M9.5 2.5h4v4M13.5 2.5l-4.5 4.5M6.5 13.5h-4v-4M2.5 13.5l4.5-4.5"),
    ),
  ];
}

/** The scale of colours, which is also a histogram of the nodes. */
function nodesFoot({ nodes }, loads, theme) {
  const tenths = Array(10).fill(0);
  for (const { share } of loads)
    if (share >= 0) tenths[Math.min(Math.max(Math.ceil(share * 10) - 1, 0), 9)]++;
  const tallest = Math.max(1, ...tenths);
  const column = (number, n) =>
    h("i", {
      "--size": `${(100 * number) / tallest}%`,
      "--fill": shade(theme, (n + 0.5) / 10),
      title: `${10 * n}–${10 * n + 10}%: ${counted(number, "node")}`,
    });
  const having = (test) => loads.filter(({ share }) => test(share)).length;
  const tally = (kind, number, text) => number > 0 && key(kind, `${count(number)} ${text}`);
  return [
    h("span", "0%"),
    h("span.spread", tenths.map(column)),
    h("span", "100%"),
    h(
      "span",
      `${count(having((share) => share === 0))} idle · ${count(having((share) => share >= 1))} full`,
    ),
    tally(
      "too-much",
      having((share) => share > 1),
      "overfull",
    ),
    tally("held", nodes.held.length, "held for pending pods"),
    tally("cordoned", nodes.cordoned.length, "cordoned"),
    tally(
      "without",
      having((share) => share < 0),
      "without it",
    ),
  ];
}
