// Each panel, as a function of the view and of what the reader has chosen (`ui`).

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
const PAGE = { queues: 200, waiting: 6, preemptions: 3, jobs: 20 };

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
  if (left) return [shown, h("p.more", h("button.link", does("more", panel), `Show more (${count(left)})`))];
  return [shown, unsent > 0 && h("p.more", `${count(unsent)} more are not listed; filter to find them.`)];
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
    h("div.tile", { "data-key": title }, h("h2.clip", title), h(`strong.${tone}`, figure), picture ?? h("span"), h("p.clip", note));
  const requested = resourcesOf(view).filter((name) => name !== "pods").slice(0, 3).map((name) => {
    const [used, most] = [view.used[name], view.capacity[name]];
    const trend = spark(view, (s) => amountIn(s.used, name), most, "accent");
    const picture = trend ?? bar(most, [["in-use", used]]);
    return tile(`${nameOf(name)} requested`, percent(used / most), picture, outOf(name, used, most));
  });
  const [waiting, pods] = [view.waiting_pods, amountIn(view.used, "pods")];
  const placed = spark(view, (s) => amountIn(s.used, "pods"), 0, "accent");
  const latest = view.preemptions[0];
  const when = view.source.role === "plan" ? "by this plan" : latest ? `the last ${span(view.time - latest.time)} ago` : "since the scheduler started";
  return [
    requested,
    tile("Pods placed", count(pods), placed, `on ${counted(view.nodes.names.length, "node")}`),
    tile("Pods pending", count(waiting), spark(view, (s) => s.waiting, 0, "wait"), waiting ? `in ${counted(view.waiting_jobs, "job")}` : "nothing waits", waiting ? "wait" : ""),
    tile("Pods preempted", count(view.preempted), null, when),
  ];
}

// Queues

/** The tightest maximum of the queue and its ancestors, or else what the cluster has. */
function ceilingOf(view, byPath, queue, resource) {
  let most = Infinity;
  for (let each = queue; each; each = each.depth && byPath.get(each.path.replace(/\.[^.]*$/, ""))) {
    if (Object.hasOwn(each.max, resource)) most = Math.min(most, each.max[resource]);
  }
  return most < Infinity ? most : amountIn(view.capacity, resource);
}

function queueRow(view, ui, byPath, queue) {
  const bounded = Object.keys({ ...queue.guaranteed, ...queue.max });
  const pressure = (name) => amountIn(queue.used, name) / (ceilingOf(view, byPath, queue, name) || 1);
  const candidates = bounded.length ? bounded : [...resourcesOf(view), "pods"];
  const resource = ui.resource || candidates.reduce((a, b) => (pressure(b) > pressure(a) ? b : a));
  const [used, pending, guaranteed] = [queue.used, queue.pending, queue.guaranteed].map((each) => amountIn(each, resource));
  const most = ceilingOf(view, byPath, queue, resource);
  const within = Math.min(used, most);
  const own = guaranteed ? Math.min(within, guaranteed) : within;
  const { unit, write } = scaleOf(resource, Math.max(most, used));
  const parts = [["in-use", own], ["on-loan", within - own], ["too-much", used - within], ["wanted", pending]];
  const notes = [
    guaranteed > 0 && `${write(guaranteed)} guaranteed`,
    pending > 0 && h("span.wait", `${write(pending)} pending`),
  ].filter(Boolean);
  const name = view.has_queues ? queue.path.split(".").pop() : queue.path;
  const open = { "aria-expanded": !ui.folded.has(queue.path), "aria-label": `Queues in ${queue.path}` };
  const filter = view.has_queues ? queue.path : `${queue.path}/`;
  return h("li.queue", { "data-key": queue.path },
    h("div.name", { "--depth": view.has_queues ? queue.depth : -1.5 },
      !queue.leaf && h("button.icon", { ...does("fold", queue.path), ...open }, chevron()),
      h("button.clip", { ...does("filter", filter), "data-row": "", title: `Show only ${queue.path}` }, name),
      queue.notes.map((note) => chip(note, note === "draining" ? "wait" : "muted"))),
    h("div",
      h("p.figures",
        h("span", h(`b.${used > most ? "bad" : ""}`, write(used)), h("span.muted", ` of ${write(most)} ${unit}`)),
        h("span.muted.clip", notes.map((note, n) => [n > 0 && " · ", note]))),
      bar(Math.max(most, used), parts, guaranteed)));
}

function queuesPanel(view, ui, jobs) {
  const byPath = new Map(view.queues.map((queue) => [queue.path, queue]));
  const lineage = (path) => path.split(".").map((_, n, parts) => parts.slice(0, n + 1).join("."));
  const named = view.queues.map((queue) => queue.path).filter((path) => mentions(ui, path));
  const used = jobs.map((job) => (view.has_queues ? job.queue : job.namespace));
  const wanted = new Set([...named, ...used].flatMap(lineage));
  const unfolded = (queue) => !lineage(queue.path).slice(0, -1).some((path) => ui.folded.has(path));
  const [rows, more] = paged(ui, "queues", view.queues.filter((q) => wanted.has(q.path) && unfolded(q)));
  const note = view.has_queues ? "use against guarantee and maximum" : "no queues are configured";
  return [
    head(view.has_queues ? "Queues" : "Namespaces", note),
    rows.length ? h("ul", rows.map((queue) => queueRow(view, ui, byPath, queue))) : empty(ui, "No pods yet."),
    more,
    h("div.legend", key("in-use", "In use"), view.has_queues && key("on-loan", "Borrowed"), key("wanted", "Pending"), view.has_queues && key("mark", "Guarantee")),
  ];
}

// Nodes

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
  const option = (value, text, chosen) => h("option", { value, selected: value === chosen ? "" : undefined }, text);
  const labels = Object.keys(nodes.labels);
  const short = (name) => (labels.filter((each) => each.endsWith(`/${name.split("/").pop()}`)).length > 1 ? name : name.split("/").pop());
  const size = lit ? `${count(lit.size)} of ${count(nodes.names.length)} match` : count(nodes.names.length);
  const wide = { "aria-pressed": ui.wide, "aria-label": "Enlarge the map", title: "Enlarge the map (m)" };
  return [
    h("h2", "Nodes"),
    h("p.clip", `${size} · by ${ui.resource ? nameOf(ui.resource) : "the fullest resource of each"}`),
    h("label", { hidden: labels.length ? undefined : "" }, "Group ",
      h("select", { "data-choice": "label", "data-key": labels.join() }, option("", "none", label), labels.map((each) => option(each, short(each), label)))),
    h("label", "Sort ", h("select", { "data-choice": "order" }, option("name", "name", ui.order), option("load", "fullest", ui.order))),
    h("button.icon", { ...does("wide"), ...wide }, glyph("M9.5 2.5h4v4M13.5 2.5l-4.5 4.5M6.5 13.5h-4v-4M2.5 13.5l4.5-4.5")),
  ];
}

/** The scale of colours, which is also a histogram of the nodes. */
function nodesFoot({ nodes }, loads, theme) {
  const tenths = Array(10).fill(0);
  for (const { share } of loads) if (share >= 0) tenths[Math.min(Math.max(Math.ceil(share * 10) - 1, 0), 9)]++;
  const tallest = Math.max(1, ...tenths);
  const column = (number, n) => h("i", {
    "--size": `${(100 * number) / tallest}%`,
    "--fill": shade(theme, (n + 0.5) / 10),
    title: `${10 * n}–${10 * n + 10}%: ${counted(number, "node")}`,
  });
  const having = (test) => loads.filter(({ share }) => test(share)).length;
  const tally = (kind, number, text) => number > 0 && key(kind, `${count(number)} ${text}`);
  return [
    h("span", "0%"), h("span.spread", tenths.map(column)), h("span", "100%"),
    h("span", `${count(having((share) => share === 0))} idle · ${count(having((share) => share >= 1))} full`),
    tally("too-much", having((share) => share > 1), "overfull"),
    tally("held", nodes.held.length, "held for pending pods"),
    tally("cordoned", nodes.cordoned.length, "cordoned"),
    tally("without", having((share) => share < 0), "without it"),
  ];
}

// Pending

function waitingPanel(view, ui, jobs) {
  const waiting = jobs.filter((job) => job.waiting);
  const unsent = ui.text ? 0 : view.waiting_jobs - waiting.length;
  const [rows, more] = paged(ui, "waiting", waiting, unsent);
  const row = (job) => {
    const open = keyOf(job) === ui.opened;
    const age = view.source.role === "plan" ? "" : ` · ${span(view.time - job.waiting_since)}`;
    return h("li.job", { "data-key": keyOf(job) },
      h("button", { ...does("why", keyOf(job)), "aria-expanded": open, "data-row": "" },
        chevron(), causeChip(job.cause), h("span.clip", fullName(job)),
        h("span.muted.small.clip", open ? job.queue : brief(job.cause.message)),
        h("span.small.number", counted(job.waiting, "pod"), h("span.muted", age))),
      open && whyOf(ui, job));
  };
  return [
    head("Pending", rows.length ? "why each job waits, and what would start it" : ""),
    rows.length ? h("ul", rows.map(row)) : empty(ui, "No pod is pending."),
    more,
  ];
}

// Preemptions and configuration

function preemptionsPanel(view, ui) {
  const groups = [];
  for (const each of view.preemptions.filter((p) => mentions(ui, `${p.pod} ${p.by} ${p.node} ${p.reason}`))) {
    const last = groups.at(-1);
    const together = last && last[0].by === each.by && last[0].reason === each.reason;
    if (together && last[0].time - each.time < 5) last.push(each);
    else groups.push([each]);
  }
  const [rows, more] = paged(ui, "preemptions", groups, ui.text ? 0 : view.preempted - view.preemptions.length);
  const row = (group) => {
    const { pod, by, time, reason } = group[0];
    const nodes = [...new Set(group.map((each) => each.node))].filter(Boolean);
    const where = nodes.length > 2 ? counted(nodes.length, "node") : nodes.join(" and ");
    const victims = h("span", { title: group.map((each) => each.pod).join("\n") }, h("b", pod), group.length > 1 && ` and ${count(group.length - 1)} more`);
    const [first, gang] = by.split(" of gang ");
    return h("li", { "data-key": `${time} ${pod}` },
      h("p", victims, by ? [h("span.muted", ` gave way to ${gang ? "gang " : ""}`), h("b", gang ?? first)] : h("span.muted", " had to leave")),
      h("span.muted.small.number", time > 0 && `${span(view.time - time)} ago`),
      h("p.muted.small", where && `On ${where}: `, reason));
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
  const reload = (each) => h("p", `${each.problem ? "Refused" : "Applied"} an edit of ${SOURCES[each.source]}, ${span(time - each.time)} ago`);
  const state = refused ? chip("Edit refused", "bad") : warnings.length ? chip(counted(warnings.length, "warning"), "wait") : chip("In force", "good");
  return [
    head("Configuration", "", state),
    h("dl.facts",
      source.role !== "plan" && [h("dt", "Last reload"), h("dd", reloads.length ? reloads.map(reload) : "None since the start")],
      h("dt", "Profiles"), h("dd", profiles.join(", ")),
      checksum && [h("dt", "Queues"), h("dd", "checksum ", h("code", { title: checksum }, checksum.slice(0, 12)))],
      warnings.length > 0 && [h("dt", "Warnings"), h("dd", warnings.map((each) => h("p.wait", each)))]),
  ];
}

// Jobs

function stateOf(job) {
  if (!job.waiting) return job.placeholders ? ["Gathering", "accent"] : ["Running", "good"];
  return job.running ? ["Partly running", "wait"] : ["Pending", "wait"];
}

function members(job) {
  const all = Math.max(job.running + job.waiting, job.minimum);
  const parts = [["in-use", job.running], ["wanted", job.waiting]];
  return h("div.members", bar(all, parts, job.minimum < all ? job.minimum : 0), `${count(job.running)} of ${count(all)}`);
}

function jobsPanel(view, ui, matching) {
  const amountColumn = (name) => ({
    title: nameOf(name),
    numeric: true,
    value: (job) => amountIn(job.used, name),
    cell: (job) => {
      const [used, pending] = [amountIn(job.used, name), amountIn(job.pending, name)];
      const { unit, write } = scaleOf(name, Math.max(used, pending));
      if (!used && !pending) return h("span.muted", "–");
      return [used > 0 && write(used), pending > 0 && h("span.wait", ` +${write(pending)}`), isBytes(name) && h("span.muted", ` ${unit}`)];
    },
  });
  const columns = [
    { title: "Job", value: (job) => `${job.namespace}/${job.name}`, cell: (job) => h("button.clip", { ...does("job", keyOf(job)), "data-row": "" }, fullName(job)) },
    { title: "Kind", value: (job) => (job.minimum ? `Gang of ${job.minimum}` : job.kind) },
    view.has_queues && { title: "Queue", value: (job) => job.queue },
    view.jobs.some((job) => job.user) && { title: "User", value: (job) => job.user },
    { title: "State", value: (job) => stateOf(job)[0], cell: (job) => chip(...stateOf(job)) },
    { title: "Pods placed", value: (job) => job.running, cell: members },
    ...resourcesOf(view).filter((name) => name !== "pods").slice(0, 3).map(amountColumn),
    view.source.role !== "plan" && { title: "Age", numeric: true, value: (job) => -job.since, cell: (job) => span(view.time - job.since) },
  ].filter(Boolean);
  const jobs = matching.filter((job) => ui.kind !== "Gangs" || job.minimum);
  const sorted = columns.find((column) => column.title === ui.sort);
  const sign = ui.reversed ? -1 : 1;
  const compare = (a, b) => (typeof a === "number" ? b - a : byName(a, b));
  if (sorted) jobs.sort((a, b) => sign * compare(sorted.value(a), sorted.value(b)));
  const [rows, more] = paged(ui, "jobs", jobs, ui.text ? 0 : view.job_count - view.jobs.length);
  const descending = sorted && jobs.length && (typeof sorted.value(jobs[0]) === "number") !== ui.reversed;
  const heading = (column) => h(`th.${column.numeric ? "number" : ""}`,
    { scope: "col", "aria-sort": column === sorted ? (descending ? "descending" : "ascending") : undefined },
    h("button", does("sort", column.title), column.title));
  const row = (job) => h("tr", { "data-key": keyOf(job) },
    columns.map((column) => h(`td.${column.numeric ? "number" : "clip"}`, (column.cell ?? column.value)(job))));
  const kinds = ["All", "Gangs"].map((kind) => h("button", { ...does("kind", kind), "aria-pressed": ui.kind === kind }, kind));
  return [
    head("Jobs and gangs", count(ui.text || ui.kind !== "All" ? jobs.length : view.job_count), h("div.segments", kinds)),
    rows.length ? h("div.scroll", h("table", h("thead", h("tr", columns.map(heading))), h("tbody", rows.map(row)))) : empty(ui, "There are none."),
    more,
  ];
}
