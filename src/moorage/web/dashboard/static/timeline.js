// Running and booked work, along one axis of time.

const HORIZONS = new Map([
  ["15m", 900],
  ["1h", 3600],
  ["6h", 21600],
  ["1d", 86400],
  ["7d", 604800],
]);
const PAST_SHARE = 0.25;
const OUTLOOK_COLUMNS = 120;

const teamOf = (job) => (view.has_queues ? job.queue || "no queue" : job.namespace);

/** Far enough to show nine in ten of the things that are known to happen. */
function horizonOf(times) {
  const ahead = times.filter((time) => time > now()).sort((a, b) => a - b);
  if (!ahead.length) return 3600;
  const needed = ahead[Math.floor(0.9 * ahead.length)] - now();
  return TICK_SECONDS.find((seconds) => seconds >= Math.max(needed, 60)) ?? needed;
}

/** By team, the largest first: how much it is expected to hold at each of the `edges`. */
function outlookOf(jobs, resource, edges) {
  const [from, step, length] = [edges[0], edges[1] - edges[0], edges.length - 1];
  const column = (time) => Math.min(Math.max(Math.round((time - from) / step), 0), length);
  const changes = new Map();
  const hold = (job, amount, start, end) => {
    if (!amount) return;
    if (!changes.has(teamOf(job))) changes.set(teamOf(job), Array(length + 1).fill(0));
    changes.get(teamOf(job))[column(start)] += amount;
    changes.get(teamOf(job))[column(end ?? Infinity)] -= amount;
  };
  const size = (each) => (resource === "pods" ? each.pods : amountIn(each.requests, resource));
  for (const job of jobs) {
    let left = amountIn(job.used, resource);
    for (const run of job.runs) {
      const amount = Math.min(size(run), left);
      hold(job, amount, from, run.end);
      left -= amount;
    }
    hold(job, left, from, endOf(job)?.end);
    for (const turn of job.turns) if (turn.start) hold(job, size(turn), turn.start, turn.end);
  }
  const running = (deltas, held = 0) => deltas.slice(0, -1).map((delta) => (held += delta));
  const series = [...changes].map(([team, deltas]) => [team, running(deltas)]);
  return series.sort(([, a], [, b]) => sum(b, Number) - sum(a, Number));
}

/** `bars` are [class, start, end, what to say]. One with no end fades out. */
function lane(id, title, amount, bars, period) {
  const piece = ([kind, start, end, said]) =>
    end === null || end > period[0]
      ? h(`i.${kind}.${end === null ? "endless" : ""}`, {
          "--from": along(start, period),
          "--until": along(end ?? Infinity, period),
          title: printable(said),
        })
      : null;
  const later = bars.length > 0 && bars.every(([, start]) => start >= period[1]);
  const track = later ? h("span.later", `${timeOf(bars[0][1])} →`) : bars.map(piece);
  return h(
    "li.lane",
    { "data-key": id },
    h("div.label", title, h("span.muted.small.number.minor", amount)),
    h("div.track", track),
  );
}

const untilWhen = (end) => (end ? `until ${timeOf(end, true)}` : "with no known end");

function runningLane(job, colour, period) {
  const { end = null, cut } = endOf(job) ?? {};
  const said = `Running since ${timeOf(job.started, true)}, ${untilWhen(end)}`;
  const bar = [`${colour(teamOf(job))}.${cut ? "cut" : ""}`, job.started, end, said];
  return lane(job.id, jobLink(job.name, job.id), mainAmount(job.used), [bar], period);
}

function bookedLane(job, colour, period) {
  const turns = job.turns.filter((turn) => turn.start).sort((a, b) => a.start - b.start);
  const { start, basis } = turns[0];
  const end = turns.every((t) => t.end)
    ? turns.reduce((last, t) => Math.max(last, t.end), 0)
    : null;
  const said = `Expected from ${timeOf(start, true)} ${untilWhen(end)}, ${BASES[basis]}`;
  const bars = [
    ["waited", job.waiting_since, start, `Waiting since ${timeOf(job.waiting_since, true)}`],
    [
      `${colour(teamOf(job))}.${job.reserved ? "booked" : "hoped"}.${turns.at(-1).cut ? "cut" : ""}`,
      start,
      end,
      said,
    ],
  ];
  const shown = start < period[1] ? bars : bars.slice(1);
  return lane(job.id, jobLink(job.name, job.id), mainAmount(job.pending), shown, period);
}

function windowLane({ nodes, from, until, queue, problem }, period) {
  const what = problem ? "Unreadable" : queue ? `Kept for ${queue}` : "Down";
  const said = problem ?? `${what}: ${nodes.slice(0, 20).join(", ")}`;
  const bar = [queue ? "kept" : "down", secondsOf(from) ?? 0, secondsOf(until), said];
  const title = h("span.clip", h("b", what), " ", few(nodes, nodeLink, 1));
  return lane(`${nodes[0]} window`, title, counted(nodes.length, "node"), [bar], period);
}

function timelineView(found) {
  const isWanted = (name) =>
    found.jobs.some((j) => amountIn(j.used, name) || amountIn(j.pending, name));
  const resource = place.resource || (resourcesOf(view).find(isWanted) ?? "cpu");
  const wanted = (amounts) => amountIn(amounts, resource);
  const others = found.jobs.filter((job) => !wanted(job.used) && !wanted(job.pending)).length;
  const firstStart = (job) =>
    job.turns.reduce((a, t) => Math.min(a, t.start ?? Infinity), Infinity);
  const ordered = (jobs, read) =>
    jobs.map((job) => [read(job), job]).sort(([a], [b]) => (a > b) - (a < b));
  const running = ordered(
    found.jobs.filter((job) => job.running && wanted(job.used)),
    (job) => endOf(job)?.end ?? Infinity,
  );
  const waiting = found.jobs.filter((job) => job.waiting && !job.foreign && wanted(job.pending));
  const booked = ordered(waiting, firstStart).filter(([start]) => start < Infinity);
  const windows = (questions.forecast.body?.windows ?? []).filter(({ nodes, queue }) =>
    found.record(lineage(queue ?? ""), nodes),
  );

  const known = [
    ...running.map(([end]) => end),
    ...booked.map(([, job]) => job.lead.end ?? firstStart(job)),
  ];
  const horizon = HORIZONS.get(place.range) ?? horizonOf(known.filter(Number.isFinite));
  const period = [now() - PAST_SHARE * horizon, now() + horizon];
  const edges = Array.from(
    { length: OUTLOOK_COLUMNS + 1 },
    (_, n) => now() + (horizon * n) / OUTLOOK_COLUMNS,
  );
  const outlook = outlookOf(found.jobs, resource, edges);
  const colour = palette(outlook.map(([team]) => team));
  const series = withOthers(outlook);
  const most = found.text ? 0 : amountIn(view.capacity, resource);
  const label = `${nameOf(resource)} expected to be in use`;

  const section = (title, note, items, draw) => {
    const [rows, more] = paged(title, items, FIRST_ROWS.section);
    const heading = h(
      "h3",
      title,
      h("span.tally", count(items.length)),
      h("span.muted.minor", note),
    );
    return (
      items.length > 0 && h("div", { "data-key": title }, heading, h("ul", rows.map(draw)), more)
    );
  };
  const untimed = questions.forecast.body ? waiting.length - booked.length : 0;
  const ranges = [["", "Auto"], ...[...HORIZONS.keys()].map((name) => [name, name])];
  return panel(
    "timeline",
    "Timeline",
    head(
      "Timeline",
      label,
      segments("range", ranges, HORIZONS.has(place.range) ? place.range : ""),
    ),
    h(
      "div.gantt",
      { "--now": PAST_SHARE / (1 + PAST_SHARE) },
      h(
        "div.lane.outlook",
        h(
          "div.label.legend",
          series.toReversed().map(([team]) => key(colour(team), team)),
        ),
        h("div.track", stacked({ edges, series, colour, resource, most, label })),
      ),
      h("div.lane.axis", h("div"), h("div.track", ticks(period, 0.7 * innerWidth))),
      section("Windows", "", windows, (each) => windowLane(each, period)),
      section("Running", "the first to end first", running, ([, job]) =>
        runningLane(job, colour, period),
      ),
      section("Expected", "the first to start first", booked, ([, job]) =>
        bookedLane(job, colour, period),
      ),
    ),
    running.length + waiting.length + windows.length === 0 && empty("Nothing runs or waits."),
    h(
      "div.legend",
      key("team-other", "Running"),
      key("team-other.booked", "Room reserved"),
      key("team-other.hoped", "Expected"),
      key("team-other.endless", "No known end"),
      key("team-other.cut", "To be preempted"),
      others > 0 &&
        h(
          "a.link",
          to({ resource: "pods" }),
          `${counted(others, "job")} with no ${nameOf(resource)}`,
        ),
      untimed > 0 &&
        h(
          "a.link",
          to({ view: "waiting" }),
          `${counted(untimed, "waiting job")} with no expected start`,
        ),
    ),
    forecastNote(),
  );
}
