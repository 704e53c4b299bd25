// One node, one job, and why it waits.

const POD_STATES = { binding: "accent", leaving: "bad", held: "wait", placeholder: "muted" };
const SHORTCUTS = [
  ["/", "Filter. Esc clears it"],
  ["1 to 5", "Go to nodes, queues, pending, preemptions or jobs"],
  ["↑ ↓", "Move through a list"],
  ["← → ↑ ↓", "Move on the map. With a filter, ← and → go to the next match"],
  ["Enter", "Open the node, job or explanation"],
  ["r", "Show the next resource"],
  ["m", "Enlarge the map"],
  ["p", "Pause updates"],
  ["t", "Light or dark"],
];

function whyOf(ui, job) {
  const asked = ui.whys.get(keyOf(job));
  const why = job.why ?? asked?.why;
  const remedy = ({ description, displaces, verified_by }) => {
    const others = displaces.length > 1 ? ` and ${count(displaces.length - 1)} more` : "";
    const cost = displaces.length > 0 && h("span.wait", ` · displaces ${displaces[0]}${others}`);
    const proof =
      verified_by === "plan"
        ? "It started in a whole plan with this change"
        : "With this change, it would start if it were next in the queue";
    return h("li.remedy", { title: proof }, glyph("M3 8.5l3.5 3.5 6.5-8"), description, cost);
  };
  const again =
    ui.live && h("button.link", does("retry", keyOf(job)), asked ? "Try again" : "Try changes");
  let remedies = h(
    "p.muted",
    asked?.problem ?? (ui.live ? "" : "Not tried: ask moorage explain about this pod."),
    " ",
    again,
  );
  if (why?.remedies.length) {
    const note = ui.live
      ? "Each was tried on the scheduler’s own state, and undone. "
      : "Each was tried, and started it.";
    remedies = [h("ul", why.remedies.map(remedy)), h("p.muted.small", note, again)];
  } else if (why) {
    const needless = ["order", "preemption"].includes(why.cause.kind);
    remedies = h(
      "p.muted",
      needless ? "It only has to wait. " : "No small change was found. ",
      again,
    );
  } else if (asked?.busy) {
    remedies = h("p.muted", "Trying changes…");
  }
  return h(
    "dl.why",
    h("dt", "Cause"),
    h("dd", h("p", (why ?? job).cause.message)),
    why?.nearest_miss && [
      h("dt", "Nearest miss"),
      h(
        "dd",
        h("button.link", does("node", why.nearest_miss.node), why.nearest_miss.node),
        `: ${why.nearest_miss.reasons.join("; ")}`,
      ),
    ],
    h("dt", "To start it"),
    h("dd", remedies),
  );
}

function meters(view, node) {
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

function nodeChips({ nodes }, node) {
  return [
    nodes.cordoned.includes(node) && chip("Cordoned", "bad"),
    nodes.held.includes(node) && chip("Room held", "wait"),
  ];
}

function drawerHead(title, ...chips) {
  const close = h(
    "button.icon",
    { ...does("close"), "aria-label": "Close", "data-key": "close" },
    glyph("M4 4l8 8M12 4l-8 8"),
  );
  return h("div.head", h("h2", { id: "drawer-title" }, title), chips, h("p"), close);
}

/** `detail` is the node's pods and labels, or a string that says why we do not have them. */
function nodeDrawer(view, name, detail) {
  const node = view.nodes.names.indexOf(name);
  if (node < 0) return [drawerHead(name), h("p.muted", "This node is no longer in the cluster.")];
  const top = [drawerHead(name, nodeChips(view, node)), meters(view, node)];
  if (typeof detail === "string") return [top, h("p.empty", detail)];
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
        "td",
        h("p.clip", { title: pod.pod }, pod.pod),
        h(
          "p.muted.small.clip",
          pod.queue,
          " ",
          pod.state !== "running" && chip(pod.state, POD_STATES[pod.state]),
        ),
      ),
      resources.map((resource) => cell(pod, resource)),
    );
  const headings = h(
    "tr",
    h("th", "Pod"),
    resources.map((each) => h("th.number", nameOf(each))),
  );
  return [
    top,
    h("h3", counted(detail.pods.length, "pod")),
    detail.pods.length > 0 &&
      h("div.scroll", h("table", h("thead", headings), h("tbody", detail.pods.map(row)))),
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

function jobDrawer(view, ui, job) {
  if (!job)
    return [
      drawerHead("This job has ended"),
      h("p.muted", "None of its pods is pending or running."),
    ];
  const list = (amounts) =>
    resourcesOf(view)
      .filter((name) => name !== "pods" && amountIn(amounts, name))
      .map((name) => quantity(name, amounts[name]))
      .join(", ");
  const facts = [
    ["Namespace", job.namespace],
    ["Kind", job.minimum ? `A gang that needs ${counted(job.minimum, "pod")} at once` : job.kind],
    ["Queue", job.queue],
    ["User", job.user],
    ["Placed", members(job)],
    ["Placeholders", job.placeholders],
    ["Uses", list(job.used)],
    ["Waits for", list(job.pending)],
    ["Age", view.source.role !== "plan" && span(view.time - job.since)],
  ];
  const nodes = [...new Set(job.nodes)].map((node) => view.nodes.names[node]).sort(byName);
  return [
    drawerHead(job.name, chip(...stateOf(job))),
    h(
      "dl.facts",
      facts.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]),
    ),
    job.waiting > 0 && [h("h3", "Why it waits"), whyOf(ui, job)],
    nodes.length > 0 && [
      h(
        "h3",
        "Nodes ",
        h("button.link.small", does("locate", `${job.namespace}/${job.name}`), "Show on the map"),
      ),
      h(
        "div.chips",
        nodes.map((name) => h("button.chip.accent", does("node", name), name)),
      ),
    ],
    job.pod && [
      h("h3", "In a terminal"),
      h(
        "code.command",
        `moorage explain ${ui.live ? `--server ${serverUrl()}` : "FILE"} --pod ${quoted(job.pod)}`,
      ),
    ],
  ];
}

const serverUrl = () => quoted(new URL(".", location.href).href.replace(/\/$/, ""));
/** For a shell, since people paste it into one. */
const quoted = (word) => (/^[\w./:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function helpDrawer() {
  return [
    drawerHead("Keyboard"),
    h(
      "dl.facts.keys",
      SHORTCUTS.map(([keys, text]) => [h("dt", h("kbd", keys)), h("dd", text)]),
    ),
  ];
}
