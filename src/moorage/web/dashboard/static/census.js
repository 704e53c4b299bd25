// The jobs of a view, with what follows from each, and with what the forecast adds.

const EMPTY_JOB = {
  queue: "",
  user: "",
  owners: [],
  minimum: 0,
  running: 0,
  leaving: 0,
  placeholders: 0,
  used: {},
  pending: {},
  nodes: [],
  started: 0,
  deadline: 0,
  waits: [],
  waiting_since: 0,
  foreign: false,
  reserved: null,
  position: 0,
};
const secondsOf = (time) => (time ? Date.parse(time) / 1000 : null);
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
const splitName = (name) => [name.slice(0, name.indexOf("/")), name.slice(name.indexOf("/") + 1)];

/** Fills in what the server leaves out. Call once for each view. */
function complete(view) {
  view.byId = new Map();
  view.jobs = view.jobs.map((given) => {
    const job = { ...EMPTY_JOB, ...given, turns: [], runs: [], lead: null };
    job.id = view.byId.has(job.name) ? `${job.name} in ${job.queue}` : job.name;
    [job.namespace, job.short] = splitName(job.name);
    job.waiting = sum(job.waits, (wait) => wait.pods);
    view.byId.set(job.id, job);
    return job;
  });
  view.waiting = view.jobs.filter((job) => job.waiting && !job.foreign);
  view.waitingPods = sum(view.waiting, (job) => job.waiting);
  view.refused = view.evictions.filter((each) => each.state === "refused");
  view.reservedFor = new Map();
  for (const job of view.waiting)
    for (const node of job.reserved ?? [])
      view.reservedFor.set(node, [...(view.reservedFor.get(node) ?? []), job]);
  return view;
}

/**
 * Gives each job its `turns` in the line and its `runs`. It has several where its pods are not
 * one gang, and `lead` is the first turn.
 */
function addForecast(view, forecast) {
  for (const job of view.jobs) [job.turns, job.runs, job.lead] = [[], [], null];
  if (!forecast) return;
  const byPod = new Map();
  for (const job of view.jobs)
    if (job.kind !== "Gang") for (const pod of job.pods) byPod.set(`${job.namespace}/${pod}`, job);
  const owner = ({ job, queue }) => {
    const named = view.byId.get(`${job} in ${queue}`) ?? view.byId.get(job);
    return named?.kind === "Gang" ? named : (byPod.get(job) ?? named);
  };
  const stay = (each, start) => {
    const end = secondsOf(each.expected_eviction ?? each.expected_end);
    return { ...each, start: secondsOf(start), end, cut: Boolean(each.expected_eviction) };
  };
  for (const each of forecast.jobs) {
    const job = owner(each);
    // A job that is newer than the forecast only shares a name with the one in it.
    if (!job?.waiting || job.waiting_since > secondsOf(forecast.time) + 1) continue;
    each.told ??= job.waits[0].cause.message;
    job.turns.push(stay(each, each.expected_start));
    job.lead = job.turns[0];
  }
  for (const each of forecast.running) {
    const job = owner(each);
    if (job?.running && job.started <= secondsOf(forecast.time) + 1)
      job.runs.push(stay(each, each.started));
  }
}

/** The history and the forecast may call a job by one of its pods, or by their controller. */
function jobCalled(view, name) {
  const [namespace, own] = splitName(name);
  const has = (job) => job.namespace === namespace && [job.pods, job.owners].flat().includes(own);
  return view.byId.get(name) ?? view.jobs.find(has);
}

const positionOf = (job) => job.lead?.position ?? (job.position || Infinity);
const inTurn = (a, b) =>
  positionOf(a) - positionOf(b) || a.waiting_since - b.waiting_since || byName(a.id, b.id);

/** The forecast assesses every job afresh. The engine's cause is newer if it has changed since. */
function causeOf({ waits, lead }) {
  const unchanged = waits.length === 1 && lead?.told === waits[0].cause.message;
  return (unchanged && lead.cause) || waits[0].cause;
}

/** When the last of a job's running pods is expected to end, if all of them are. */
function endOf({ runs, running, deadline }) {
  // It started after the forecast was made, or there is none yet.
  if (!runs.length && deadline > now()) return { end: deadline, basis: "limits" };
  const known = runs.length && runs.every((run) => run.end) && sum(runs, (r) => r.pods) >= running;
  return known ? runs.reduce((a, b) => (b.end > a.end ? b : a)) : null;
}

function totalOf(jobs, part) {
  const total = Object.create(null);
  for (const job of jobs)
    for (const name in job[part]) total[name] = (total[name] ?? 0) + job[part][name];
  return total;
}
