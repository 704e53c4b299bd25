// Use by team over time.

/** How long, and the seconds of one column. */
const PERIODS = new Map([
  ["10m", [600, 10]],
  ["1h", [3600, 60]],
  ["1d", [86400, 1800]],
  ["7d", [604800, 10800]],
  ["30d", [2592000, 43200]],
]);
const GROUPINGS = [
  ["queue", "Queue"],
  ["user", "User"],
  ["namespace", "Namespace"],
];
const LEAST_COLUMNS = 4;
/** Until the reader chooses, a day, or less if the history is shorter. */
let usualPeriod = "1d";

/** The history counts cores and GiB. */
const unitOf = (resource) => (isBytes(resource) ? 2 ** 30 : resource === "cpu" ? 1000 : 1);

/** The first bucket in which anybody used anything. The history may not go back further. */
const firstUsed = ({ usage, buckets }) =>
  buckets.findIndex((_, n) =>
    usage.some(({ series }) => Object.values(series).some((of) => of[n])),
  );

function askUsage(range, by) {
  const [length, step] = PERIODS.get(range);
  const asked = questions.usage.want({ since: `${length}s`, step: `${step}s`, by });
  if (range === place.range || !asked.body) return [range, asked];
  const age = now() - (secondsOf(asked.body.buckets[firstUsed(asked.body)]) ?? now());
  const enough = [...PERIODS].find(([, [seconds]]) => seconds >= age)?.[0] ?? range;
  if (PERIODS.get(enough)[0] >= length) return [range, asked];
  return askUsage((usualPeriod = enough), by);
}

function usageReport({ body, at }, range, by, found) {
  const resource = mainResource() === "pods" ? "cpu" : mainResource();
  const hoursOf = (use) => amountIn(use.hours, resource);
  const terms = ({ name }) => (by === "queue" ? lineage(name) : [name]).map(lower);
  // A filter on a job or a node says nothing about whose use to show.
  const matching = body.usage.filter((use) => found.record(terms(use)));
  const uses = (matching.length ? matching : body.usage).filter(hoursOf);
  uses.sort((a, b) => hoursOf(b) - hoursOf(a));
  if (!uses.length)
    return [h("p.empty", `No ${nameOf(resource)} was used in this time.`), memoryNote(body)];

  // The first column and the last are cut short, and so are averaged over less time.
  const starts = body.buckets.map(secondsOf);
  const [, step] = PERIODS.get(range);
  const until = Math.min(Math.max(at, starts.at(-1)), starts.at(-1) + step);
  const whole = until - starts.at(-1) >= Math.max(step / 4, 8);
  const first = Math.max(1, Math.min(firstUsed(body), starts.length - LEAST_COLUMNS));
  const edges = [...starts.slice(first), ...(whole ? [until] : [])];
  const averages = (use) =>
    edges
      .slice(1)
      .map(
        (end, n) => (use.series[resource][n + first] * 3600 * unitOf(resource)) / (end - edges[n]),
      );
  const named = (use) => use.name || "no name";
  const colour = palette(uses.map(named));
  const series = withOthers(uses.map((use) => [named(use), averages(use)]));
  const most = found.text && matching.length ? 0 : amountIn(view.capacity, resource);
  const label = `${nameOf(resource)} in use by ${by}`;

  const total = sum(body.usage, hoursOf);
  const amount = (title, read) => ({
    title,
    kind: "number.minor",
    value: read,
    cell: (use) => (read(use) ? quantity(resource, read(use)) : "–"),
  });
  const queues = new Map(view.queues.map((queue) => [queue.path, queue]));
  const guarantee = (use) => amountIn(queues.get(use.name)?.guaranteed ?? {}, resource);
  const columns = [
    {
      title: GROUPINGS.find(([name]) => name === by)[1],
      kind: "title",
      value: named,
      cell: (use) =>
        h(
          "a.legend",
          { ...to({ q: use.name }), "data-row": "" },
          key(colour(named(use)), named(use)),
        ),
    },
    {
      title: `${isBytes(resource) ? "GiB" : nameOf(resource)} hours`,
      kind: "number",
      value: hoursOf,
      cell: (use) => (hoursOf(use) < 100 ? HUNDREDTHS : WHOLE).format(hoursOf(use)),
    },
    {
      title: "Share",
      value: hoursOf,
      cell: (use) =>
        h(
          "div.members",
          bar(total, [[colour(named(use)), hoursOf(use)]]),
          percent(hoursOf(use) / total),
        ),
    },
    amount("Average", (use) => sum(averages(use), Number) / (edges.length - 1)),
    amount("Peak", (use) => Math.max(...averages(use))),
    by === "queue" && view.has_queues && amount("Guaranteed", guarantee),
  ];
  return [
    !matching.length && h("p.note", `No ${by} matches “${place.q}”, so these are all.`),
    stacked({ edges, series, colour, resource, most, label }),
    ticks([edges[0], edges.at(-1)], innerWidth),
    table("usage", columns, uses, named),
    memoryNote(body),
  ];
}

function usageView(found) {
  const usual = view.has_queues ? "queue" : "namespace";
  const by = GROUPINGS.some(([name]) => name === place.by) ? place.by : usual;
  const [range, asked] = askUsage(PERIODS.has(place.range) ? place.range : usualPeriod, by);
  const ranges = [...PERIODS.keys()].map((name) => [name, name]);
  const choices = [segments("by", GROUPINGS, by), segments("range", ranges, range)];
  return panel(
    "usage",
    "Usage",
    head("Usage", "what pods requested while they had a node", choices),
    asked.body && usageReport(asked, range, by, found),
    (asked.problem || !asked.body) && h("p.empty", asked.problem ?? "Loading…"),
  );
}
