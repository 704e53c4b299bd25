// The table of jobs and gangs.

function stateOf(job) {
  if (!job.waiting) return job.placeholders ? ["Gathering", "accent"] : ["Running", "good"];
  return job.running ? ["Partly running", "wait"] : ["Pending", "wait"];
}

function members(job) {
  const all = Math.max(job.running + job.waiting, job.minimum);
  const parts = [
    ["in-use", job.running],
    ["wanted", job.waiting],
  ];
  return h(
    "div.members",
    bar(all, parts, job.minimum < all ? job.minimum : 0),
    `${count(job.running)} of ${count(all)}`,
  );
}

function columnsOf(view) {
  const amountColumn = (name) => ({
    title: nameOf(name),
    numeric: true,
    value: (job) => amountIn(job.used, name),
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
  });
  return [
    {
      title: "Job",
      value: (job) => `${job.namespace}/${job.name}`,
      cell: (job) =>
        h("button.clip", { ...does("job", keyOf(job)), "data-row": "" }, fullName(job)),
    },
    { title: "Kind", value: (job) => (job.minimum ? `Gang of ${job.minimum}` : job.kind) },
    view.has_queues && { title: "Queue", value: (job) => job.queue },
    view.jobs.some((job) => job.user) && { title: "User", value: (job) => job.user },
    { title: "State", value: (job) => stateOf(job)[0], cell: (job) => chip(...stateOf(job)) },
    { title: "Pods placed", value: (job) => job.running, cell: members },
    ...resourcesOf(view)
      .filter((name) => name !== "pods")
      .slice(0, 3)
      .map(amountColumn),
    view.source.role !== "plan" && {
      title: "Age",
      numeric: true,
      value: (job) => -job.since,
      cell: (job) => span(view.time - job.since),
    },
  ].filter(Boolean);
}

function jobsPanel(view, ui, matching) {
  const columns = columnsOf(view);
  const jobs = matching.filter((job) => ui.kind !== "Gangs" || job.minimum);
  const sorted = columns.find((column) => column.title === ui.sort);
  const sign = ui.reversed ? -1 : 1;
  const compare = (a, b) => (typeof a === "number" ? b - a : byName(a, b));
  if (sorted) jobs.sort((a, b) => sign * compare(sorted.value(a), sorted.value(b)));
  const [rows, more] = paged(ui, "jobs", jobs, ui.text ? 0 : view.job_count - view.jobs.length);
  const descending =
    sorted && jobs.length && (typeof sorted.value(jobs[0]) === "number") !== ui.reversed;
  const heading = (column) =>
    h(
      `th.${column.numeric ? "number" : ""}`,
      {
        scope: "col",
        "aria-sort": column === sorted ? (descending ? "descending" : "ascending") : undefined,
      },
      h("button", does("sort", column.title), column.title),
    );
  const row = (job) =>
    h(
      "tr",
      { "data-key": keyOf(job) },
      columns.map((column) =>
        h(`td.${column.numeric ? "number" : "clip"}`, (column.cell ?? column.value)(job)),
      ),
    );
  const kinds = ["All", "Gangs"].map((kind) =>
    h("button", { ...does("kind", kind), "aria-pressed": ui.kind === kind }, kind),
  );
  return [
    head(
      "Jobs and gangs",
      count(ui.text || ui.kind !== "All" ? jobs.length : view.job_count),
      h("div.segments", kinds),
    ),
    rows.length
      ? h(
          "div.scroll",
          h("table", h("thead", h("tr", columns.map(heading))), h("tbody", rows.map(row))),
        )
      : empty(ui, "There are none."),
    more,
  ];
}
