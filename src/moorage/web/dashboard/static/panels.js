// The smaller panels, and what all share. Each is a function of the view and of what the reader
// has chosen (`ui`).

const CAUSES = new Map([
  ["gate", ["Gated", "muted"]],
  ["acl", ["Access", "bad"]],
  ["placement", ["No queue", "bad"]],
  ["quota", ["Quota", "borrowed"]],
  ["order", ["In line", "muted"]],
  ["gang", ["Gang", "accent"]],
  ["nodes", ["Nodes", "wait"]],
  ["numa", ["NUMA", "wait"]],
  ["volume", ["Volume", "wait"]],
  ["devices", ["Devices", "wait"]],
  ["preemption", ["Starting", "good"]],
  ["error", ["Error", "bad"]],
]);
const SOURCES = { config: "--config", queues: "--queues", configmap: "the ConfigMap" };
const PAGE = { queues: 200, waiting: 5, preemptions: 3, jobs: 20 };

const keyOf = (job) => JSON.stringify([job.kind, job.namespace, job.name, job.queue]);
const fullName = (job) => [h("span.muted", `${job.namespace}/`), h("b", job.name)];
const causeChip = ({ kind }) => chip(...(CAUSES.get(kind) ?? [kind, "wait"]));
const mentions = (ui, text) => text.toLowerCase().includes(ui.text);
const head = (title, note, ...more) => h("div.head", h("h2", title), h("p.clip", note), more);
const empty = (ui, text) => h("p.empty", ui.text ? `Nothing here matches “${ui.text}”.` : text);
const key = (kind, text) => h("span", h(`i.${kind}`), text);

function jobsMatching(view, ui) {
  const isQueue = view.has_queues && view.queues.some((queue) => queue.path === ui.text);
  return view.jobs.filter((job) =>
    isQueue
      ? `${job.queue}.`.startsWith(`${ui.text}.`)
      : mentions(ui, `${job.namespace}/${job.name} ${job.queue} ${job.user} ${job.kind}`),
  );
}

/** The first rows, and a way to get more. `unsent` are rows that the server left out. */
function paged(ui, panel, rows, unsent = 0) {
  const shown = rows.slice(0, ui.limits[panel] ?? PAGE[panel]);
  const left = rows.length - shown.length;
  if (left)
    return [
      shown,
      h("p.more", h("button.link", does("more", panel), `Show more (${count(left)})`)),
    ];
  return [
    shown,
    unsent > 0 && h("p.more", `${count(unsent)} more are not listed; filter to find them.`),
  ];
}

// Summary

function spark(view, read, most, tone) {
  const samples = [...view.trend, { time: view.time, used: view.used, waiting: view.waiting_pods }];
  if (samples.length < 4) return null;
  const [start, top] = [samples[0].time, Math.max(most, 1, ...samples.map(read))];
  const x = (sample) => (100 * (sample.time - start)) / (view.time - start || 1);
  const points = samples.map((s) => `${x(s).toFixed(1)},${(28 - (27 * read(s)) / top).toFixed(1)}`);
  const label = `The last ${span(view.time - start)}`;
  return h(
    `svg.spark.${tone}`,
    { viewBox: "0 0 100 28", preserveAspectRatio: "none", role: "img", "aria-label": label },
    h("polygon", { points: `0,28 ${points.join(" ")} 100,28` }),
    h("polyline", { points: points.join(" ") }),
  );
}

function tiles(view) {
  const tile = (title, figure, picture, note, tone = "") =>
    h(
      "div.tile",
      { "data-key": title },
      h("h2.clip", title),
      h(`strong.${tone}`, figure),
      picture ?? h("span"),
      h("p.clip", note),
    );
  const requested = resourcesOf(view)
    .filter((name) => name !== "pods")
    .slice(0, 3)
    .map((name) => {
      const [used, most] = [view.used[name], view.capacity[name]];
      const trend = spark(view, (s) => amountIn(s.used, name), most, "accent");
      const picture = trend ?? bar(most, [["in-use", used]]);
      return tile(
        `${nameOf(name)} requested`,
        percent(used / most),
        picture,
        outOf(name, used, most),
      );
    });
  const [waiting, pods] = [view.waiting_pods, amountIn(view.used, "pods")];
  const placed = spark(view, (s) => amountIn(s.used, "pods"), 0, "accent");
  const latest = view.preemptions[0];
  const when =
    view.source.role === "plan"
      ? "by this plan"
      : latest
        ? `the last ${span(view.time - latest.time)} ago`
        : "since the scheduler started";
  return [
    requested,
    tile("Pods placed", count(pods), placed, `on ${counted(view.nodes.names.length, "node")}`),
    tile(
      "Pods pending",
      count(waiting),
      spark(view, (s) => s.waiting, 0, "wait"),
      waiting ? `in ${counted(view.waiting_jobs, "job")}` : "nothing waits",
      waiting ? "wait" : "",
    ),
    tile("Pods preempted", count(view.preempted), null, when),
  ];
}

// Pending

function waitingPanel(view, ui, jobs) {
  const waiting = jobs.filter((job) => job.waiting);
  const unsent = ui.text ? 0 : view.waiting_jobs - waiting.length;
  const [rows, more] = paged(ui, "waiting", waiting, unsent);
  const row = (job) => {
    const open = keyOf(job) === ui.opened;
    const { cause } = (open && ui.whys.get(keyOf(job))?.why) || job;
    const age = view.source.role === "plan" ? "" : ` · ${span(view.time - job.waiting_since)}`;
    return h(
      "li.job",
      { "data-key": keyOf(job) },
      h(
        "button",
        { ...does("why", keyOf(job)), "aria-expanded": open, "data-row": "" },
        chevron(),
        causeChip(cause),
        h("span.clip", fullName(job)),
        h("span.muted.small.clip", open ? job.queue : summary(cause.message)),
        h("span.small.number", counted(job.waiting, "pod"), h("span.muted", age)),
      ),
      open && whyOf(ui, job),
    );
  };
  return [
    head("Pending", rows.length ? "why each job waits, and what would start it" : ""),
    rows.length ? h("ul", rows.map(row)) : empty(ui, "No pod is pending."),
    more,
  ];
}

// Preemptions and configuration

function preemptionsPanel(view, ui) {
  const taker = ({ by }) => by.split(" of gang ").pop();
  const groups = [];
  for (const each of view.preemptions.filter((p) =>
    mentions(ui, `${p.pod} ${p.by} ${p.node} ${p.reason}`),
  )) {
    const last = groups.at(-1);
    const together = last && taker(last[0]) === taker(each) && last[0].reason === each.reason;
    if (together && last[0].time - each.time < 5) last.push(each);
    else groups.push([each]);
  }
  const [rows, more] = paged(
    ui,
    "preemptions",
    groups,
    ui.text ? 0 : view.preempted - view.preemptions.length,
  );
  const row = (group) => {
    const { pod, by, time, reason } = group[0];
    const nodes = [...new Set(group.map((each) => each.node))].filter(Boolean);
    const where = nodes.length > 2 ? counted(nodes.length, "node") : nodes.join(" and ");
    const victims = h(
      "span",
      { title: group.map((each) => each.pod).join("\n") },
      h("b", pod),
      group.length > 1 && ` and ${count(group.length - 1)} more`,
    );
    const [first, gang] = by.split(" of gang ");
    return h(
      "li",
      { "data-key": `${time} ${pod}` },
      h(
        "p",
        victims,
        by
          ? [h("span.muted", ` gave way to ${gang ? "gang " : ""}`), h("b", gang ?? first)]
          : h("span.muted", " had to leave"),
      ),
      h("span.muted.small.number", time > 0 && `${span(view.time - time)} ago`),
      h("p.muted.small", where && `On ${where}: `, reason),
    );
  };
  return [
    head("Preemptions", rows.length && view.source.role !== "plan" ? "the newest first" : ""),
    rows.length ? h("ul.events", rows.map(row)) : empty(ui, "Nobody has been preempted."),
    more,
  ];
}

function configurationPanel({ configuration, source, time }) {
  const { profiles, checksum, warnings, reloads } = configuration;
  const refused = reloads.some((each) => each.problem);
  const reload = (each) =>
    h(
      "p",
      `${each.problem ? "Refused" : "Applied"} an edit of ${SOURCES[each.source]}, ${span(time - each.time)} ago`,
    );
  const state = refused
    ? chip("Edit refused", "bad")
    : warnings.length
      ? chip(counted(warnings.length, "warning"), "wait")
      : chip("In force", "good");
  return [
    head("Configuration", "", state),
    h(
      "dl.facts",
      source.role !== "plan" && [
        h("dt", "Last reload"),
        h("dd", reloads.length ? reloads.map(reload) : "None since the start"),
      ],
      h("dt", "Profiles"),
      h("dd", profiles.join(", ")),
      checksum && [
        h("dt", "Queues"),
        h("dd", "checksum ", h("code", { title: checksum }, checksum.slice(0, 12))),
      ],
      warnings.length > 0 && [
        h("dt", "Warnings"),
        h(
          "dd",
          warnings.map((each) => h("p.wait", each)),
        ),
      ],
    ),
  ];
}
