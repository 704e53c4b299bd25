// What surrounds the heat map.

const ZONE = "topology.kubernetes.io/zone";
const NO_GROUPS = "none";
const MOST_GROUPS = 256;
const UNUSABLE = { not_ready: "Not ready", cordoned: "Cordoned", down: "Down" };

/** Those that put the nodes neither all together nor each apart. */
function groupingLabels({ labels, names }) {
  const groups = ({ values, of }) => values.length + of.includes(-1);
  const useful = (n) => n > 1 && n < names.length && n <= MOST_GROUPS;
  return Object.keys(labels).filter((label) => useful(groups(labels[label])));
}

function meters(node) {
  const { allocatable, requested } = view.nodes;
  const row = (name) => {
    const [used, most] = [requested[name][node], allocatable[name][node]];
    const { unit, write } = scaleOf(name, most);
    return [
      h("span.muted.clip", nameOf(name)),
      bar(most, [[used > most ? "too-much" : "in-use", used]]),
      h("span.number", `${write(used)} / ${write(most)}`, isBytes(name) && ` ${unit}`),
    ];
  };
  return h(
    "div.meters",
    resourcesOf(view)
      .filter((name) => allocatable[name][node])
      .map(row),
  );
}

function nodeChips(node) {
  const { unusable, held } = view.nodes;
  return [
    unusable[node] && chip(UNUSABLE[unusable[node]], "bad"),
    held.includes(node) && chip("Room held", "wait"),
    view.reservedFor.has(node) && chip("Reserved", "borrowed"),
  ];
}

function showTip(spot, box, byKeyboard) {
  const tip = $("tip");
  tip.hidden = !spot || $("drawer").open;
  if (tip.hidden) return;
  show(tip, h("p.chips", h("b.clip", spot.name), nodeChips(spot.node)), meters(spot.node));
  const below = box.bottom + 8 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${below ? box.bottom + 8 : box.top - 8 - tip.offsetHeight}px`;
  const load =
    spot.share < 0
      ? "has none of this resource"
      : `${percent(spot.share)} ${nameOf(spot.resource)}`;
  if (byKeyboard)
    show(
      $("readout"),
      `${spot.name}, ${load}${spot.unusable ? `, ${UNUSABLE[spot.unusable]}` : ""}`,
    );
}

function drawNodes({ lit }) {
  const { nodes, reservedFor } = view;
  const labels = groupingLabels(nodes);
  const label = labels.find((each) => each === (place.group || ZONE)) ?? NO_GROUPS;
  const loads = loadsOf(nodes, place.resource ? [place.resource] : resourcesOf(view));
  show($("nodes-head"), nodesHead(view, labels, label, lit));
  show(
    $("nodes-foot"),
    nodes.names.length
      ? nodesFoot(view, loads, theme())
      : h("p.empty", "The cluster has no nodes."),
  );
  const height = place.map
    ? Math.max(0.7 * innerHeight, 300)
    : nodes.names.length > 400
      ? 400
      : 280;
  const grouping = labels.includes(label) ? nodes.labels[label] : null;
  const fullestFirst = place.order === "load";
  map.show({ nodes, reservedFor, loads, grouping, fullestFirst, lit, theme: theme(), height });
}

function nodesHead({ nodes }, labels, label, lit) {
  const option = (value, text, chosen) =>
    h("option", { value, selected: value === chosen ? "" : undefined }, text);
  const short = (name) =>
    labels.filter((each) => each.endsWith(`/${name.split("/").pop()}`)).length > 1
      ? name
      : name.split("/").pop();
  const size = lit
    ? `${count(lit.size)} of ${count(nodes.names.length)} match`
    : count(nodes.names.length);
  const wide = {
    "aria-pressed": Boolean(place.map),
    "aria-label": "Enlarge the map",
    title: "Enlarge the map (m)",
  };
  return [
    h("h2", "Nodes"),
    h(
      "p.clip",
      `${size} · by ${place.resource ? nameOf(place.resource) : "the fullest resource of each"}`,
    ),
    h(
      "label",
      { hidden: labels.length ? undefined : "" },
      "Group ",
      h(
        "select",
        { "data-choice": "group", "data-key": `${label} ${labels}` },
        option(NO_GROUPS, "none", label),
        labels.map((each) => option(each, short(each), label)),
      ),
    ),
    h(
      "label",
      "Sort ",
      h(
        "select",
        { "data-choice": "order", "data-key": place.order },
        option("", "name", place.order),
        option("load", "fullest", place.order),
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
function nodesFoot({ nodes, reservedFor }, loads, theme) {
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
  const idle = loads.filter(({ share }, node) => share === 0 && !nodes.unusable[node]).length;
  const unusable = ([why, label]) =>
    tally(
      why === "cordoned" ? why : "unready",
      Object.values(nodes.unusable).filter((each) => each === why).length,
      lower(label),
    );
  const tally = (kind, number, text) => number > 0 && key(kind, `${count(number)} ${text}`);
  return [
    h("span", "0%"),
    h("span.spread", tenths.map(column)),
    h("span", "100%"),
    h("span", `${count(idle)} idle · ${count(having((share) => share >= 1))} full`),
    tally(
      "too-much",
      having((share) => share > 1),
      "overfull",
    ),
    tally("held", nodes.held.length, "held for pending pods"),
    tally("reserved", reservedFor.size, "reserved"),
    Object.entries(UNUSABLE).map(unusable),
    tally(
      "without",
      having((share) => share < 0),
      "without it",
    ),
  ];
}
