// What a plan does to each job. With changes, only what they make different, as `plan` prints it.

/** The heading in a plan, the one in a what-if, and the tone. */
const EFFECTS = new Map([
  ["breaks", ["Broken", "Would break", "bad"]],
  ["evicted", ["Evicted", "Would be evicted", "bad"]],
  ["shrinks", ["Partly evicted", "Would lose pods, and go on", "bad"]],
  ["restarts", ["", "Would restart elsewhere", "wait"]],
  ["waits", ["Pending", "Would wait", "wait"]],
  ["starts", ["Placed", "Would start", "good"]],
  ["spared", ["", "Would no longer be evicted", "good"]],
]);

const isWhatIf = () => Boolean(view?.plan?.totals_without);

function effectStory({ job, effect, pods, nodes, left, cause, reason, evicted_by, evicts }) {
  if (effect === "waits") return [chip(...OUTLOOKS[cause.outlook]), " ", briefly(job, cause)];
  const named = (name) => h("a.link", toJob(name), name);
  const by = evicted_by.length > 0 && [" for ", few(evicted_by, named)];
  const loses = effect === "breaks" && `loses ${counted(pods.length, "pod")} `;
  return joined(
    [
      left.length > 0 && [loses, "from ", few(left, nodeLink), by, `: ${reason}`],
      nodes.length > 0 && [left.length ? "now on " : "on ", few(nodes, nodeLink, 3)],
      evicts.length > 0 && ["evicts ", few(evicts, named)],
      cause && `then waits: ${briefly(job, cause)}`,
    ],
    "; ",
  );
}

function effectsPanel(effect, jobs) {
  const [plain, whatIf, tone] = EFFECTS.get(effect);
  const some = ({ pods, size }) =>
    pods.length < size && effect !== "breaks"
      ? `${count(pods.length)} of ${count(size)}`
      : count(size);
  const columns = [
    { ...jobColumn, value: (each) => each.job, cell: (each) => jobLink(each.job) },
    queueColumn(),
    { title: "Pods", kind: "number", value: (each) => each.size, cell: some },
    {
      title: "Requests",
      kind: "number.minor",
      value: (each) => amountIn(each.requests, mainResource()),
      cell: (each) => mainAmount(each.requests),
    },
    { title: "What happens", kind: "prose", cell: effectStory },
  ];
  const title = isWhatIf() ? whatIf : plain;
  return panel(
    effect,
    title,
    head(h(`span.${tone}`, title), counted(new Set(jobs.map((each) => each.job)).size, "job")),
    table(effect, columns, jobs, (each) => `${each.job} ${each.pods[0]}`, FIRST_ROWS.section),
  );
}

function queueChanges({ used, used_without }) {
  const resources = place.resource
    ? [place.resource]
    : resourcesOf(view).filter((n) => n !== "pods");
  const amount = (all, path, name) => amountIn(amountIn(all, path) || {}, name);
  const rows = [...new Set(Object.keys({ ...used_without, ...used }))]
    .sort(byName)
    .flatMap((path) => resources.map((name) => [path, name]))
    .map(([path, name]) => ({
      path,
      name,
      old: amount(used_without, path, name),
      now: amount(used, path, name),
    }))
    .filter((row) => row.old !== row.now);
  const figure = (title, read) => ({
    title,
    kind: "number",
    cell: (row) => quantity(row.name, read(row)),
  });
  const change = ({ name, old, now }) =>
    `${now > old ? "+" : "−"}${quantity(name, Math.abs(now - old))}`;
  const columns = [
    { title: "Queue", kind: "clip", cell: (row) => h("b", row.path) },
    { title: "Resource", kind: "minor", cell: (row) => nameOf(row.name) },
    figure("Without the changes", (row) => row.old),
    figure("With them", (row) => row.now),
    { title: "Change", kind: "number", cell: change },
  ];
  const changes = table("queue changes", columns, rows, (row) => `${row.path} ${row.name}`);
  return (
    rows.length > 0 &&
    panel("queue-changes", "Queues", head("Queues", "whose use changes"), changes)
  );
}

function effectsView(found) {
  const { jobs, totals, totals_without } = view.plan;
  const terms = ({ job, queue, pods }) =>
    [...[job, ...pods].flatMap(bothNames), splitName(job)[0], ...lineage(queue)].map(lower);
  const present = new Set(found.jobs.map((job) => job.name));
  const matching = jobs.filter(
    (e) => present.has(e.job) || found.record(terms(e), [...e.nodes, ...e.left]),
  );
  const total = (name) =>
    tile(
      `Pods ${name}`,
      count(totals[name]),
      null,
      totals_without ? `${count(totals_without[name])} without the changes` : "by this plan",
    );
  const sections = [...EFFECTS.keys()]
    .map((effect) => [effect, matching.filter((each) => each.effect === effect)])
    .filter(([, some]) => some.length);
  const nothing = isWhatIf()
    ? "The changes make no difference to who starts, waits or is evicted."
    : "No pod is placed, pending or evicted.";
  return [
    h("section.tiles", { "aria-label": "Summary" }, Object.keys(totals).map(total)),
    sections.length
      ? sections.map((each) => effectsPanel(...each))
      : panel("same", "Jobs", empty(nothing)),
    isWhatIf() && queueChanges(view.plan),
  ];
}
