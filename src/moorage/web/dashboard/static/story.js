// One job: what it is, why it waits, and all that has happened to it.

const MOST_NODES_LISTED = 48;

/** [time, tone, what] for each thing that the history knows of. */
function pastOf(story, job) {
  const refused = new Set(job ? refusalsOf(job).flatMap((each) => each.pods) : []);
  const events = [
    [secondsOf(story.submitted), "muted", [h("b", "Submitted"), story.user && ` by ${story.user}`]],
  ];
  for (const run of story.runs) {
    const [start, end] = [secondsOf(run.start), secondsOf(run.end)];
    const waited = run.wait_seconds >= 1 && `, after waiting ${span(run.wait_seconds)}`;
    const pods = ` ${counted(run.pods, "pod")} on `;
    events.push([start, "good", [h("b", "Started"), pods, few(run.nodes, nodeLink, 3), waited]]);
    if (end && run.outcome !== "evicted" && Object.hasOwn(ENDINGS, run.outcome)) {
      const [word, tone] = ENDINGS[run.outcome];
      events.push([end, tone, [h("b", word), ` after ${span(end - start)}`]]);
    }
  }
  for (const { time, pods, displaced_by, reason } of story.evictions) {
    const by = displaced_by && [" to ", h("a.link", toJob(displaced_by), displaced_by)];
    const verb = pods.every((pod) => refused.has(pod)) ? "Was to lose" : "Lost";
    const what = [h("b", `${verb} ${counted(pods.length, "pod")}`), by, h("p.muted.small", reason)];
    events.push([secondsOf(time), "bad", what]);
  }
  return events.sort(([a], [b]) => a - b);
}

function futureOf(job) {
  const [end, { lead }] = [endOf(job), job];
  const events = [];
  const note = (basis) => h("p.muted.small.sentence", BASES[basis]);
  if (lead?.start) {
    const what = [
      h("b", job.turns.length > 1 ? "Its first pod is expected to start" : "Expected to start"),
      " on ",
      few(lead.nodes, nodeLink, 3),
      note(lead.basis),
    ];
    events.push([lead.start, "future", what]);
  }
  const last = lead ? job.turns.length === 1 && lead : end;
  if (last?.end) {
    const what = h("b", last.cut ? "Expected to be preempted" : "Expected to end");
    events.push([last.end, "future", [what, !lead && !last.cut && note(last.basis)]]);
  }
  return events;
}

function storyOf(name, job) {
  // The history may know a workload's pods by another name, but it always knows a pod's own.
  const pod = job?.kind !== "Gang" && job?.pods.length ? `${job.namespace}/${job.pods[0]}` : name;
  const asked = questions.story.want({ job: pod, limit: 5 });
  const story = asked.body?.jobs[0];
  const events = [...(story ? pastOf(story, job) : []), ...(job ? futureOf(job) : [])];
  const event = ([time, tone, what]) =>
    h("li", h("time.muted", timeOf(time, true)), h(`i.${tone}`), h("div", what));
  const namesakes = (asked.body?.jobs.length ?? 0) - 1;
  const missing = job
    ? "The history has nothing on it yet."
    : "The history has no job of this name.";
  return [
    story,
    [
      h("h3", "Story", story && story.job !== name && h("span.muted", ` of ${story.job}`)),
      h("ul.story", events.map(event)),
      !story && h("p.muted", asked.problem ?? (asked.body ? missing : "Loading…")),
      namesakes > 0 && h("p.note", "Earlier jobs had this name too; moorage history lists them."),
      !story && asked.body && memoryNote(asked.body),
    ],
  ];
}

function nodeList(title, indexes, more) {
  const names = [...new Set(indexes)].map((node) => view.nodes.names[node]).sort(byName);
  const left = names.length - MOST_NODES_LISTED;
  const chips = names
    .slice(0, MOST_NODES_LISTED)
    .map((name) => h("a.chip.accent", toNode(name), name));
  return (
    names.length > 0 && [
      h("h3", title, " ", more),
      h("div.chips", chips, left > 0 && chip(`${count(left)} more`)),
    ]
  );
}

function formerJobDrawer(name) {
  if (!live)
    return [drawerHead(name), h("p.muted", "None of its pods is left at the end of the plan.")];
  const [story, told] = storyOf(name, null);
  return [
    drawerHead(name, Object.hasOwn(ENDINGS, story?.state ?? "") && chip(...ENDINGS[story.state])),
    story
      ? facts([
          ["Queue", view.has_queues && story.queue],
          ["User", story.user],
          ["Waited", span(story.wait_seconds)],
          ["Ran", span(story.run_seconds)],
        ])
      : h("p.muted", "No pod of a job by this name was pending or running at the last look."),
    told,
  ];
}

function jobDrawer(id) {
  const job = jobCalled(view, id);
  if (!job) return formerJobDrawer(id);
  const all = (amounts) =>
    Object.keys(amounts)
      .filter((name) => name !== "pods")
      .sort((a, b) => isDevice(b) - isDevice(a))
      .map((name) => quantity(name, amounts[name]))
      .join(", ");
  const locate = to({ view: "overview", q: job.name, job: "" });
  const onMap = h("a.link.small", locate, "Show on the map");
  const pod = job.waits[0]?.pod ?? (job.pods.length > 0 && `${job.namespace}/${job.pods[0]}`);
  const command = () =>
    `moorage explain ${live ? `--server ${serverUrl()}` : "FILE"} --pod ${quoted(pod)}`;
  const waits = job.waiting > 0 && !job.foreign;
  return [
    drawerHead(job.short, chip(...stateOf(job))),
    refusalsOf(job).map(({ pods, error }) =>
      h("p.banner", h("b", `${counted(pods.length, "pod")} could not be evicted. `), error),
    ),
    facts([
      ["Namespace", job.namespace],
      ["Kind", job.minimum ? `A gang that needs ${counted(job.minimum, "pod")} at once` : job.kind],
      ["Queue", job.queue],
      ["User", job.user],
      ["Placed", members(job)],
      ["Placeholders", job.placeholders],
      ["Uses", all(job.used)],
      ["Waits for", all(job.pending)],
      ["Turn", waits && positionCell(job) && `Number ${positionCell(job)} in the line`],
      ["Starts", waits && live && causeOf(job).outlook !== "never" && startOf(job)],
      [
        "Reserved",
        job.reserved && `${job.reserved.length ? "Room" : "Quota"} is kept for it as it comes free`,
      ],
    ]),
    job.waiting > 0 && [h("h3", "Why it waits"), whyOf(job)],
    live && !job.foreign && storyOf(job.name, job)[1],
    nodeList("Nodes", job.nodes, onMap),
    nodeList("Reserved nodes", job.reserved ?? [], !job.nodes.length && onMap),
    pod && [h("h3", "In a terminal"), h("code.command", command())],
  ];
}

const serverUrl = () => quoted(new URL(".", location.href).href.replace(/\/$/, ""));
/** For a shell, since people paste it into one. */
const quoted = (word) => (/^[\w./:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
