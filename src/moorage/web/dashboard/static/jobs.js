// The table of all jobs, and of those that have ended.

const MOST_ENDED = 500;
const ENDINGS = {
  succeeded: ["Succeeded", "good"],
  failed: ["Failed", "bad"],
  evicted: ["Evicted", "bad"],
  deleted: ["Deleted", "muted"],
};
const JOB_KINDS = new Map([
  ["", ["All", () => true]],
  ["running", ["Running", (job) => job.running]],
  ["waiting", ["Waiting", (job) => job.waiting]],
  ["gangs", ["Gangs", (job) => job.kind === "Gang"]],
]);

const refusalsOf = (job) =>
  job.leaving ? view.refused.filter((each) => each.job === job.name) : [];

function stateOf(job) {
  if (refusalsOf(job).length) return ["Eviction refused", "bad"];
  if (job.waiting && job.foreign) return ["Not ours", "muted"];
  if (job.waiting) return job.running ? ["Partly running", "wait"] : ["Waiting", "wait"];
  if (job.leaving && !job.running) return ["Leaving", "muted"];
  return job.placeholders ? ["Gathering", "accent"] : ["Running", "good"];
}

function members(job) {
  const all = Math.max(job.running + job.leaving + job.waiting, job.minimum);
  const parts = [
    ["in-use", job.running],
    ["too-much", job.leaving],
    ["wanted", job.waiting],
  ];
  return h(
    "div.members",
    bar(all, parts, job.minimum < all ? job.minimum : 0),
    `${count(job.running + job.leaving)} of ${count(all)}`,
  );
}

function amountColumn(name, number) {
  return {
    title: nameOf(name),
    kind: number ? "number.minor" : "number",
    // Those that hold it come first, and then those that wait for it.
    value: (job) => amountIn(job.used, name) || -1 / amountIn(job.pending, name),
    cell: (job) => {
      const [used, pending] = [amountIn(job.used, name), amountIn(job.pending, name)];
      const { unit, write } = scaleOf(name, Math.max(used, pending));
      if (!used && !pending) return h("span.muted", "–");
      return [
        used > 0 && write(used),
        pending > 0 && h("span.wait", ` +${write(pending)}`),
        isBytes(name) && h("span.muted", ` ${unit}`),
      ];
    },
  };
}

const userColumn = (jobs) =>
  jobs.some((job) => job.user) && { title: "User", kind: "clip.minor", value: (job) => job.user };

function presentJobs(jobs) {
  const resources = new Set([place.resource, ...resourcesOf(view)]);
  const columns = [
    jobColumn,
    {
      title: "Kind",
      kind: "clip.minor",
      value: (j) => (j.minimum ? `Gang of ${j.minimum}` : j.kind),
    },
    queueColumn(),
    userColumn(view.jobs),
    { title: "State", value: (job) => stateOf(job)[0], cell: (job) => chip(...stateOf(job)) },
    {
      title: "Pods placed",
      kind: "minor",
      value: (job) => job.running + job.leaving,
      cell: members,
    },
    ...[...resources]
      .filter((name) => name && name !== "pods")
      .slice(0, 3)
      .map(amountColumn),
    live && {
      title: "Age",
      kind: "number.minor",
      value: (job) => -job.since,
      cell: (job) => span(now() - job.since),
    },
  ];
  const part = (word, amounts) => amounts.length > 0 && `${word} ${amounts.join(", ")}`;
  const totals = [
    counted(jobs.length, "job"),
    part("using", amountsOf(totalOf(jobs, "used"))),
    part("waiting for", amountsOf(totalOf(jobs, "pending"))),
  ];
  const newest = jobs.toSorted((a, b) => b.since - a.since);
  const past =
    live &&
    place.q &&
    h("p.note", h("a.link", to({ show: "ended" }), "Look among the jobs that have ended"));
  return [
    joined(totals, " · "),
    jobs.length
      ? table("jobs", columns, newest, (job) => job.id)
      : [empty("There are none."), past],
  ];
}

function endedJobs(found) {
  const { body, problem } = questions.ended.want({ limit: MOST_ENDED });
  if (!body) return ["", h("p.empty", problem ?? "Loading…")];
  const terms = ({ job, queue, user }) =>
    [...bothNames(job), splitName(job)[0], ...lineage(queue), user].map(lower);
  const jobs = body.jobs.filter(
    (story) =>
      Object.hasOwn(ENDINGS, story.state) &&
      found.record(
        terms(story),
        story.runs.flatMap((run) => run.nodes),
      ),
  );
  const lasted = (title, read) => ({
    title,
    kind: "number",
    value: read,
    cell: (s) => span(read(s)),
  });
  const columns = [
    { ...jobColumn, value: (story) => story.job, cell: (story) => jobLink(story.job) },
    queueColumn(),
    userColumn(jobs),
    { title: "State", value: (story) => story.state, cell: (s) => chip(...ENDINGS[s.state]) },
    { title: "Pods", kind: "number.minor", value: (story) => story.pods },
    lasted("Waited", (story) => story.wait_seconds),
    lasted("Ran", (story) => story.run_seconds),
    { title: "Evictions", kind: "number.minor", value: (story) => story.evictions.length },
    {
      title: "Submitted",
      kind: "number.minor",
      value: (story) => secondsOf(story.submitted),
      cell: (story) => timeOf(secondsOf(story.submitted)),
    },
  ];
  const among = body.more ? `, among the newest ${count(MOST_ENDED)}` : "";
  const byName =
    place.q.includes("/") && h("p.note", h("a.link", toJob(place.q.trim()), `Look up ${place.q}`));
  return [
    `${counted(jobs.length, "job")}${among}`,
    [
      jobs.length
        ? table("ended", columns, jobs, (story) => `${story.job} ${story.submitted}`)
        : [empty("None has ended."), byName],
      memoryNote(body),
    ],
  ];
}

const memoryNote = ({ complete_since }) =>
  complete_since &&
  h(
    "p.note",
    `This scheduler remembers only since ${timeOf(secondsOf(complete_since))}. Give it --history to keep more.`,
  );

function jobsView(found) {
  const ended = live && place.show === "ended";
  const chosen = ended || JOB_KINDS.has(place.show) ? place.show : "";
  const choices = [...JOB_KINDS].map(([name, [label, test]]) => [
    name,
    label,
    h("span.tally", count(found.jobs.filter(test).length)),
  ]);
  const [totals, rows] = ended
    ? endedJobs(found)
    : presentJobs(found.jobs.filter(JOB_KINDS.get(chosen)[1]));
  const kinds = segments("show", live ? [...choices, ["ended", "Ended"]] : choices, chosen);
  return panel("jobs", "Jobs", head("Jobs", totals, kinds), rows);
}
