// The waiting line.

const FIRST_IN_OVERVIEW = 7;

const positionCell = (job) => (positionOf(job) < Infinity ? count(positionOf(job)) : "");

function causeCell(job) {
  const cause = causeOf(job);
  const others = job.waits.length > 1 && h("b", `${count(job.waits.length)} causes: `);
  const title = printable(cause.message);
  return h(
    "p.clip.muted",
    { title },
    outlookChip(job),
    " ",
    h("span.minor", others, briefly(job.name, cause)),
  );
}

function lineColumns() {
  const resource = mainResource();
  return {
    position: {
      title: "#",
      kind: "number.muted",
      rising: true,
      value: positionOf,
      cell: positionCell,
    },
    job: {
      ...jobColumn,
      cell: (job) =>
        h("div.chips", jobColumn.cell(job), job.reserved && chip("Reserved", "borrowed")),
    },
    queue: queueColumn(),
    pods: { title: "Pods", kind: "number.minor", value: (job) => job.waiting },
    needs: {
      title: "Needs",
      kind: "number.minor",
      value: (job) => amountIn(job.pending, resource),
      cell: (job) => mainAmount(job.pending),
    },
    waited: live && {
      title: "Waited",
      kind: "number.minor",
      value: (job) => -job.waiting_since,
      cell: (job) => span(now() - job.waiting_since),
    },
    start: live && {
      title: "Expected start",
      kind: "when",
      rising: true,
      value: (job) => job.lead?.start ?? Infinity,
      cell: startOf,
    },
    cause: { title: "Why", kind: "fill", value: (job) => causeOf(job).message, cell: causeCell },
  };
}

/** Another scheduler's pods are in no line of ours, but one that is looked for may be meant for us. */
const lineOf = (found) =>
  found.jobs.filter((job) => job.waiting && (found.text || !job.foreign)).sort(inTurn);

function forecastNote() {
  if (!live) return null;
  const { body, problem } = questions.forecast;
  if (problem) return h("p.note.wait", `There is no new forecast. ${problem}`);
  if (!body) return h("p.note", "Working out turns and expected starts…");
  const age = now() - secondsOf(body.time);
  return h(
    "p.note",
    `Forecast ${age < 10 ? "just now" : `${span(age)} ago`}, supposing that nothing more arrives and that jobs run to their time limits. `,
    "A ~ marks a time that rests on past runs.",
    body.warnings.map((each) => h("span.wait", ` ${each[0].toUpperCase()}${each.slice(1)}.`)),
  );
}

function lineView(found) {
  const all = lineOf(found);
  const having = (outlook) => all.filter((job) => !job.foreign && causeOf(job).outlook === outlook);
  const chosen = Object.hasOwn(OUTLOOKS, place.show) ? place.show : "";
  const jobs = chosen ? having(chosen) : all;
  const choice = (value, label, some) => [value, label, h("span.tally", count(some.length))];
  const outlooks = Object.entries(OUTLOOKS).map(([name, [label]]) =>
    choice(name, label, having(name)),
  );
  const totals = [
    counted(jobs.length, "job"),
    counted(
      sum(jobs, (job) => job.waiting),
      "pod",
    ),
    ...amountsOf(totalOf(jobs, "pending")),
  ];
  return panel(
    "waiting",
    "Waiting line",
    head(
      "Waiting line",
      totals.join(" · "),
      segments("show", [choice("", "All", all), ...outlooks], chosen),
    ),
    jobs.length
      ? [table("line", Object.values(lineColumns()), jobs, (job) => job.id), forecastNote()]
      : empty(all.length ? "There are none." : "No job waits."),
  );
}

function nextInLine(found) {
  const soonest = (job) =>
    job.lead?.start ?? Number.MAX_VALUE / (causeOf(job).outlook === "never" ? 1 : 2);
  const jobs = lineOf(found).sort((a, b) => soonest(a) - soonest(b));
  const { job, needs, start, cause } = lineColumns();
  const columns = [job, needs, start, cause].map((c) => c && { ...c, value: undefined });
  const title = live ? "Next to start" : "Still waiting";
  const all = h("a.link.small", to({ view: "waiting" }), `All ${count(jobs.length)}`);
  return panel(
    "next",
    title,
    head(title, "", jobs.length > 0 && all),
    jobs.length
      ? table("next", columns, jobs.slice(0, FIRST_IN_OVERVIEW), (each) => each.id)
      : empty("No job waits."),
  );
}
