// The conversation with the scheduler. A small pulse says whether it is well and whether anything
// has changed. All else is asked for while it is on show, and less often the more it costs.

const PULSE_MS = 1500;
const PULSE_TIMEOUT_MS = 3000;
const TIMEOUT_MS = 120_000;
const PODS_AND_NODES_PER_SECOND = 1500;
const REST_PER_FORECAST_SECOND = 30;
const OLDEST_SECONDS = 60;

/** Storage may be forbidden, as it is for a file in some browsers. */
function stored(storage, name, value) {
  try {
    if (value !== undefined) window[storage].setItem(`moorage.${name}`, value);
    return window[storage].getItem(`moorage.${name}`) ?? "";
  } catch {
    return value ?? "";
  }
}

let view = JSON.parse($("view").textContent);
const live = view === null;
if (!live) complete(view);

const link = {
  token: stored("sessionStorage", "token"),
  pulse: null,
  trouble: null,
  paused: false,
  /** The latest time at which the view is known to have been true. */
  trueAt: 0,
};
/** By the scheduler's clock, since the reader's may be wrong. */
const now = () => Math.max(link.pulse?.time ?? 0, view?.time ?? 0);

async function get(path, query = {}, timeout = TIMEOUT_MS) {
  const headers = link.token ? { Authorization: `Bearer ${link.token}` } : {};
  let answer;
  try {
    const options = { headers, signal: AbortSignal.timeout(timeout), cache: "no-store" };
    answer = await fetch(`moorage/${path}?${new URLSearchParams(query)}`, options);
    const body = await answer.json();
    if (answer.ok) return { body };
    return { trouble: { status: answer.status, message: body.message } };
  } catch {
    const failed = answer && !answer.ok;
    const message = failed
      ? `The scheduler answered ${answer.status}.`
      : "The scheduler does not answer.";
    return { trouble: { status: failed ? answer.status : 0, message } };
  }
}

/** One thing that the page asks for, with the latest answer. */
class Question {
  constructor(path, { rest = () => 2, arrived = () => {} } = {}) {
    Object.assign(this, { path, rest, arrived, key: null, busy: false, took: 0 });
  }

  /** Asks if the query is new, or if the cluster has changed and the rest is over. */
  want(query = {}, again = false) {
    const key = JSON.stringify(query);
    const fresh = this.key !== key || again;
    if (fresh) Object.assign(this, { key, body: undefined, problem: undefined, at: -Infinity });
    const age = now() - this.at;
    const changed = this.problem || this.version !== link.pulse?.version || age > OLDEST_SECONDS;
    const idle = (link.paused || document.hidden) && this.at > -Infinity;
    if (live && !this.busy && !idle && !link.trouble && changed && age >= this.rest(this))
      this.ask(query, key);
    return this;
  }

  async ask(query, key) {
    const [began, version] = [performance.now(), link.pulse?.version];
    this.busy = true;
    const { body, trouble } = await get(this.path, query);
    this.busy = false;
    if (key === this.key && !(link.paused && this.body)) {
      Object.assign(this, { body: body ?? this.body, problem: trouble?.message, at: now() });
      [this.version, this.took] = [body?.version ?? version, (performance.now() - began) / 1000];
      if (body) this.arrived(body);
    }
    draw();
  }
}

const sizeOf = (view) => view.nodes.names.length + amountIn(view.used, "pods") + view.waitingPods;
const viewRest = () => Math.max(1, view ? sizeOf(view) / PODS_AND_NODES_PER_SECOND : 0);
const questions = {
  view: new Question("dashboard/view", {
    rest: viewRest,
    arrived(body) {
      view = complete(body);
      if (!link.pulse.problem) link.trueAt = Math.max(link.trueAt, body.time);
      addForecast(view, questions.forecast.body);
    },
  }),
  forecast: new Question("v1/queue", {
    rest: ({ took }) =>
      Math.max(viewRest(), Math.min(REST_PER_FORECAST_SECOND * (took - 0.3), 900)),
    arrived: (body) => addForecast(view, body),
  }),
  node: new Question("dashboard/node"),
  story: new Question("v1/history", { rest: () => 4 }),
  ended: new Question("v1/history", { rest: () => 15 }),
  usage: new Question("v1/usage", { rest: () => 10 }),
};

let [timer, pulsing] = [0, false];

async function takePulse() {
  clearTimeout(timer);
  if (!live || pulsing || link.paused || document.hidden) return;
  pulsing = true;
  const { body, trouble } = await get("dashboard/pulse", {}, PULSE_TIMEOUT_MS);
  pulsing = false;
  if (trouble?.status !== 401) timer = setTimeout(takePulse, PULSE_MS);
  if (link.paused) return;
  [link.pulse, link.trouble] = [body ?? link.pulse, trouble];
  if (body && !body.problem && body.version === view?.version) link.trueAt = body.time;
  draw();
  if (trouble?.status === 401) $("token").focus();
}
