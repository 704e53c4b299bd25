// What opens at the side, but for a job: a node, and the list of keys.

const POD_STATES = { binding: "accent", leaving: "bad", held: "wait", placeholder: "muted" };
const SHORTCUTS = [
  ["/", "Filter. Esc clears it"],
  ["1 to 6", "Go to a view"],
  ["↑ ↓", "Move through a list"],
  ["← → ↑ ↓", "Move on the map. With a filter, ← and → go to the next match"],
  ["Enter", "Open the node or job"],
  ["r", "Show the next resource"],
  ["m", "Enlarge the map"],
  ["p", "Pause updates"],
  ["t", "Light or dark"],
];

function drawerHead(title, ...chips) {
  const close = h(
    "button.icon",
    { ...does("close"), "aria-label": "Close", "data-key": "close" },
    glyph("M4 4l8 8M12 4l-8 8"),
  );
  return h("div.head", h("h2", { id: "drawer-title" }, title), chips, h("p"), close);
}

function nodeDrawer(name) {
  const node = view.nodes.names.indexOf(name);
  if (node < 0) return [drawerHead(name), h("p.muted", "There is no such node in the cluster.")];
  const holders = view.reservedFor.get(node);
  const top = [
    drawerHead(name, nodeChips(node)),
    meters(node),
    holders &&
      h(
        "p.note",
        "Room that comes free here is kept for ",
        few(holders, (job) => h("a.link", toJob(job.id), job.name)),
      ),
  ];
  const asked = live ? questions.node.want({ name }) : { body: view.node_details[name] };
  const detail = asked.body;
  if (!detail) return [top, h("p.empty", asked.problem ?? "Loading…")];
  const resources = resourcesOf(view)
    .filter((each) => each !== "pods" && view.nodes.allocatable[each][node])
    .slice(0, 3);
  const cell = (pod, resource) => {
    const amount = amountIn(pod.requests, resource);
    const text = isBytes(resource)
      ? quantity(resource, amount)
      : scaleOf(resource, amount).write(amount);
    return h("td.number", amount ? text : "–");
  };
  const row = (pod) =>
    h(
      "tr",
      { "data-key": pod.pod },
      h(
        "td.title",
        h("a", toJob(pod.job), fullName(pod.pod)),
        h(
          "p.muted.small.clip",
          pod.queue,
          " ",
          pod.state !== "running" && chip(pod.state, POD_STATES[pod.state]),
        ),
      ),
      resources.map((resource) => cell(pod, resource)),
    );
  const size = (pod) => amountIn(pod.requests, resources[0]);
  const largest = detail.pods.toSorted((a, b) => size(b) - size(a) || byName(a.pod, b.pod));
  const headings = h(
    "tr",
    h("th", "Pod"),
    resources.map((each) => h("th.number", nameOf(each))),
  );
  return [
    top,
    h("h3", counted(detail.pods.length, "pod")),
    detail.pods.length > 0 &&
      h("div.scroll", h("table", h("thead", headings), h("tbody", largest.map(row)))),
    detail.taints.length > 0 && [
      h("h3", "Taints"),
      h(
        "div.chips",
        detail.taints.map((each) => chip(each, "wait")),
      ),
    ],
    h("h3", "Labels"),
    h(
      "div.chips",
      Object.entries(detail.labels).map(([label, value]) => chip(`${label}=${value}`)),
    ),
  ];
}

function helpDrawer() {
  return [
    drawerHead("Keyboard"),
    h(
      "dl.facts.keys",
      SHORTCUTS.map(([keys, text]) => [h("dt", h("kbd", keys)), h("dd", text)]),
    ),
  ];
}
