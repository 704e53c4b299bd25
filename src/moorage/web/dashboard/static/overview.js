// The first view: totals, the map, the queues, and the heads of the other lists.

const SOURCES = { config: "--config", queues: "--queues", configmap: "the ConfigMap" };

function spark(read, most, tone) {
  const samples = [...view.trend, { time: view.time, used: view.used, waiting: view.waitingPods }];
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

const tile = (title, figure, picture, note, tone = "") =>
  h(
    "div.tile",
    { "data-key": title },
    h("h2.clip", title),
    h(`strong.${tone}`, figure),
    picture ?? h("span"),
    h("p", note),
  );

/** Only on the nodes that take new pods. */
function freeOf({ allocatable, requested, unusable }, name) {
  const free = allocatable[name].map((most, node) =>
    unusable[node] ? 0 : most - requested[name][node],
  );
  return sum(free, (amount) => Math.max(amount, 0));
}

function resourceTile(name) {
  const [used, most] = [view.used[name], view.capacity[name]];
  const picture =
    spark((s) => amountIn(s.used, name), most, "accent") ?? bar(most, [["in-use", used]]);
  const free = scaleOf(name, most).write(freeOf(view.nodes, name));
  return tile(
    `${nameOf(name)} requested`,
    percent(used / most),
    picture,
    `${outOf(name, used, most)} · ${free} free`,
  );
}

function tiles() {
  const { waiting, waitingPods, evictions, evicted, source } = view;
  const running = view.jobs.filter((job) => job.running).length;
  const pods = `${counted(amountIn(view.used, "pods"), "pod")} on ${counted(view.nodes.names.length, "node")}`;
  const never = waiting.filter((job) => causeOf(job).outlook === "never").length;
  const line = [counted(waitingPods, "pod"), never && `${count(never)} can never start`].filter(
    Boolean,
  );
  const latest = evictions.find((each) => each.state === "done");
  const when = latest ? `the last ${span(now() - latest.time)} ago` : "since it began to lead";
  return [
    resourcesOf(view)
      .filter((name) => name !== "pods")
      .slice(0, 3)
      .map(resourceTile),
    tile(
      "Jobs running",
      count(running),
      spark((s) => amountIn(s.used, "pods"), 0, "accent"),
      pods,
    ),
    tile(
      "Jobs waiting",
      count(waiting.length),
      spark((s) => s.waiting, 0, "wait"),
      waiting.length ? line.join(" · ") : "nothing waits",
      waiting.length ? "wait" : "",
    ),
    source.role === "standby"
      ? tile("Pods preempted", "–", null, "a standby does not know")
      : tile("Pods preempted", count(evicted), null, live ? when : "by this plan"),
  ];
}

function configurationPanel({ configuration, source }) {
  const { profiles, checksum, warnings, reloads } = configuration;
  const refused = reloads.some((each) => each.problem);
  const reload = (each) =>
    h(
      "p",
      `${each.problem ? "Refused" : "Applied"} an edit of ${SOURCES[each.source]}, ${span(now() - each.time)} ago`,
    );
  const state = refused
    ? chip("Edit refused", "bad")
    : warnings.length
      ? chip(counted(warnings.length, "warning"), "wait")
      : chip("In force", "good");
  return panel(
    "configuration",
    "Configuration",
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
  );
}

function drawOverview(found) {
  $("overview").classList.toggle("wide", Boolean(place.map));
  show($("tiles"), tiles());
  show($("queues"), queuesPanel(found));
  show(
    $("lists"),
    nextInLine(found),
    h("div", { id: "side" }, latestEvictions(found), configurationPanel(view)),
  );
  drawNodes(found);
}
