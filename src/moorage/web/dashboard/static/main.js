// The page's state, its controls, and its conversation with the scheduler.

const POLL_MS = 2000;
const WHY_SECONDS = 15;
const TIMEOUT_MS = 120_000;
// Trying remedies costs the scheduler time, so on a larger cluster it waits for a click.
const MOST_NODES_TRIED_UNASKED = 500;
const ROLES = {
  active: ["Live", "good"],
  standby: ["Standby", "muted"],
  shadow: ["Shadow", "borrowed"],
  plan: ["Plan", "accent"],
};
const PANELS = ["map", "queues", "waiting", "preemptions", "jobs"];
const ZONE = "topology.kubernetes.io/zone";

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
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const ui = {
  live: view === null,
  token: stored("sessionStorage", "token"),
  theme: stored("localStorage", "theme"),
  text: "",
  resource: "",
  label: null,
  order: "name",
  wide: false,
  kind: "All",
  sort: "",
  reversed: false,
  limits: {},
  folded: new Set(),
  opened: null,
  chosen: false,
  whys: new Map(),
  drawer: null,
  paused: false,
  trouble: null,
};
const theme = () => ui.theme || (prefersDark.matches ? "dark" : "light");
const jobOf = (wanted) => view.jobs.find((job) => keyOf(job) === wanted);
const map = new HeatMap($("map"), { point: showTip, open: (name) => act("node", name) });

// Drawing

function draw() {
  document.documentElement.dataset.theme = theme();
  drawStatus();
  const main = document.querySelector("main");
  const locked = ui.trouble?.status === 401;
  [$("login").hidden, main.hidden] = [!locked, locked || !view];
  if (main.hidden) return;
  main.classList.toggle("stale", Boolean(ui.trouble));
  main.classList.toggle("wide", ui.wide);
  const resources = resourcesOf(view);
  if (!resources.includes(ui.resource)) ui.resource = "";
  const segment = (name) =>
    h(
      "button",
      {
        ...does("resource", name),
        "aria-pressed": ui.resource === name,
        title: name || "Whichever is tightest",
      },
      name ? nameOf(name) : "Auto",
    );
  show(
    $("resource"),
    ["", ...resources.filter((name, n) => n < 5 || name === ui.resource)].map(segment),
  );
  const jobs = jobsMatching(view, ui);
  openFirstWaiting(jobs);
  show($("tiles"), tiles(view));
  show($("queues"), queuesPanel(view, ui, jobs));
  show($("waiting"), waitingPanel(view, ui, jobs));
  show($("preemptions"), preemptionsPanel(view, ui));
  show($("configuration"), configurationPanel(view));
  show($("jobs"), jobsPanel(view, ui, jobs));
  drawNodes(ui.resource ? [ui.resource] : resources, jobs);
  drawDrawer();
}

function drawStatus() {
  const { trouble } = ui;
  let state = view ? ROLES[view.source.role] : ["Connecting", "muted"];
  if (ui.paused) state = ["Paused", "wait"];
  if (trouble)
    state =
      trouble.status === 401
        ? ["Locked", "muted"]
        : trouble.status === 503
          ? ["Not ready", "wait"]
          : ["Unreachable", "bad"];
  const at = view && ui.live ? ` · ${new Date(view.time * 1000).toLocaleTimeString()}` : "";
  show($("status"), chip(...state), view && h("span.muted.clip", view.source.name, at));
  $("pause").hidden = !ui.live;
  $("pause").ariaPressed = ui.paused;
  document.title = view?.waiting_pods ? `Moorage · ${count(view.waiting_pods)} pending` : "Moorage";
  const refusals = view?.configuration.reloads.filter((each) => each.problem) ?? [];
  show(
    $("banners"),
    trouble &&
      trouble.status !== 401 &&
      h(
        "p.banner",
        h("b", view ? "This is not up to date. " : "There is nothing to show yet. "),
        trouble.message,
      ),
    refusals.map((each) =>
      h(
        "p.banner",
        h("b", `The last edit of ${SOURCES[each.source]} was refused, and nothing changed. `),
        each.problem,
      ),
    ),
  );
  show(
    $("login-note"),
    ui.token
      ? "That token was refused."
      : "Give the one in moorage run’s --token-file, or on the HTTPS port a Kubernetes token.",
  );
}

function drawNodes(resources, jobs) {
  const { nodes } = view;
  const label = ui.label ?? (Object.hasOwn(nodes.labels, ZONE) ? ZONE : "");
  const [loads, lit] = [loadsOf(nodes, resources), nodesMatching(view, ui, jobs)];
  show($("nodes-head"), nodesHead(view, ui, label, lit));
  show(
    $("nodes-foot"),
    nodes.names.length
      ? nodesFoot(view, loads, theme())
      : h("p.empty", "The cluster has no nodes."),
  );
  const height = ui.wide ? Math.max(0.7 * innerHeight, 300) : nodes.names.length > 400 ? 400 : 280;
  map.show({ nodes, loads, label, fullestFirst: ui.order === "load", lit, theme: theme(), height });
}

function drawDrawer() {
  const [dialog, { drawer }] = [$("drawer"), ui];
  if (!drawer) return dialog.close();
  const content = {
    node: () =>
      nodeDrawer(
        view,
        drawer.value,
        view.node_details?.[drawer.value] ?? drawer.detail ?? "Loading…",
      ),
    job: () => jobDrawer(view, ui, jobOf(drawer.value)),
    help: helpDrawer,
  };
  show(dialog, h("div", content[drawer.kind]()));
  if (!dialog.open) dialog.showModal();
}

function showTip(spot, box, byKeyboard) {
  const tip = $("tip");
  tip.hidden = !spot || Boolean(ui.drawer);
  if (tip.hidden) return;
  show(
    tip,
    h("p.chips", h("b.clip", spot.name), nodeChips(view, spot.node)),
    meters(view, spot.node),
  );
  const below = box.bottom + 8 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${below ? box.bottom + 8 : box.top - 8 - tip.offsetHeight}px`;
  const load =
    spot.share < 0
      ? "has none of this resource"
      : `${percent(spot.share)} ${nameOf(spot.resource)}`;
  if (byKeyboard) show($("readout"), `${spot.name}, ${load}${spot.cordoned ? ", cordoned" : ""}`);
}

/** Until the reader chooses, the job that has waited longest shows its explanation. */
function openFirstWaiting(jobs) {
  const waiting = jobs.filter((job) => job.waiting);
  if (!waiting.some((job) => keyOf(job) === ui.opened) && (ui.opened || !ui.chosen)) {
    [ui.opened, ui.chosen] = [waiting.length ? keyOf(waiting[0]) : null, false];
  }
  const job = ui.opened && jobOf(ui.opened);
  if (job && view.nodes.names.length <= MOST_NODES_TRIED_UNASKED) askWhy(job);
}

// Asking the scheduler

async function get(path, query = {}) {
  const headers = ui.token ? { Authorization: `Bearer ${ui.token}` } : {};
  let answer;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    answer = await fetch(`moorage/${path}?${new URLSearchParams(query)}`, { headers, signal });
    const body = await answer.json();
    if (answer.ok) return { body };
    return { trouble: { status: answer.status, message: body.message } };
  } catch {
    const message = answer
      ? `The scheduler answered ${answer.status}.`
      : "The scheduler does not answer.";
    return { trouble: { status: answer?.status ?? 0, message } };
  }
}

async function askWhy(job, again = false) {
  const [id, about] = [keyOf(job), `${job.pod} ${job.cause.message}`];
  const last = ui.whys.get(id);
  if (!ui.live || last?.busy || (last?.about === about && view.time < last.until && !again)) return;
  const asked = {
    about,
    until: view.time + WHY_SECONDS,
    busy: true,
    why: again ? undefined : last?.why,
  };
  ui.whys.set(id, asked);
  const { body, trouble } = await get("dashboard/why", { pod: job.pod });
  Object.assign(asked, { busy: false, why: body, problem: trouble?.message });
  draw();
}

async function askNode(drawer) {
  if (!ui.live || drawer?.kind !== "node") return;
  const { body, trouble } = await get("dashboard/node", { name: drawer.value });
  drawer.detail = body ?? trouble.message;
  drawDrawer();
}

let [timer, polling] = [0, false];

async function poll() {
  clearTimeout(timer);
  if (!ui.live || polling || ui.paused || document.hidden) return;
  polling = true;
  const partial = view && view.jobs.length < view.job_count;
  const { body, trouble } = await get("dashboard/view", partial ? { q: ui.text } : {});
  polling = false;
  if (trouble?.status !== 401) pollIn(POLL_MS);
  if (ui.paused) return;
  [view, ui.trouble] = [body ?? view, trouble];
  const waiting = new Set(view?.jobs.filter((job) => job.waiting).map(keyOf));
  for (const id of ui.whys.keys()) if (!waiting.has(id)) ui.whys.delete(id);
  draw();
  askNode(ui.drawer);
  if (trouble?.status === 401) $("token").focus();
}

function pollIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(poll, ms);
}

// Controls

function setFilter(text) {
  if ($("filter").value !== text) $("filter").value = text;
  [ui.text, ui.limits] = [text.trim().toLowerCase(), {}];
  if (view && view.jobs.length < view.job_count) pollIn(300);
}

const actions = {
  filter: (text) => setFilter(ui.text === text.toLowerCase() ? "" : text),
  resource: (name) => (ui.resource = name),
  nextResource() {
    const all = ["", ...(view ? resourcesOf(view) : [])];
    ui.resource = all[(all.indexOf(ui.resource) + 1) % all.length];
  },
  fold: (path) => ui.folded.delete(path) || ui.folded.add(path),
  more: (panel) => (ui.limits[panel] = 3 * (ui.limits[panel] ?? PAGE[panel])),
  kind: (kind) => (ui.kind = kind),
  sort: (title) => ([ui.sort, ui.reversed] = [title, ui.sort === title && !ui.reversed]),
  wide: () => (ui.wide = !ui.wide),
  why(id) {
    [ui.opened, ui.chosen] = [ui.opened === id ? null : id, true];
    if (ui.opened) askWhy(jobOf(id));
  },
  retry: (id) => askWhy(jobOf(id), true),
  node: (value) => askNode((ui.drawer = { kind: "node", value })),
  job(value) {
    ui.drawer = { kind: "job", value };
    if (jobOf(value).waiting) askWhy(jobOf(value));
  },
  locate(text) {
    setFilter(text);
    ui.drawer = null;
    $("drawer").close();
    $("map").focus();
  },
  help: () => (ui.drawer = { kind: "help" }),
  close: () => (ui.drawer = null),
  theme: () => (ui.theme = stored("localStorage", "theme", theme() === "dark" ? "light" : "dark")),
  pause() {
    ui.paused = ui.live && !ui.paused;
    poll();
  },
};
const KEYS = new Map(
  Object.entries({ r: "nextResource", m: "wide", p: "pause", t: "theme", "?": "help" }),
);

function act(action, value) {
  actions[action](value);
  draw();
}

function moveInList(from, step) {
  const rows = [...(from.closest(".panel")?.querySelectorAll("[data-row]") ?? [])];
  const row = from.closest("li, tr")?.querySelector("[data-row]");
  const next = rows[row ? rows.indexOf(row) + step : 0];
  next?.focus();
  return Boolean(next);
}

/** Returns whether the key was ours. */
function press({ key, target }) {
  if (key === "Escape" && ui.text) act("filter", "");
  else if (key === "Escape" && target === $("filter")) target.blur();
  else if (key === "Enter" && target === $("filter")) $("map").focus();
  else if (target.matches("input, select")) return false;
  else if (key === "/") $("filter").select();
  else if (/^[1-5]$/.test(key)) moveInList($(PANELS[key - 1]), 0) || $(PANELS[key - 1]).focus();
  else if (key === "ArrowDown" || key === "ArrowUp")
    return moveInList(target, key === "ArrowUp" ? -1 : 1);
  else if (KEYS.has(key)) act(KEYS.get(key));
  else return false;
  return true;
}

document.addEventListener("keydown", (event) => {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || ui.drawer) return;
  if (press(event)) event.preventDefault();
});
document.addEventListener("click", ({ target }) => {
  const control = target.closest("[data-action]");
  if (control) act(control.dataset.action, control.dataset.value);
  else if (target === $("drawer")) act("close"); // the backdrop
});
document.addEventListener("change", ({ target }) => {
  if (!target.dataset.choice) return;
  ui[target.dataset.choice] = target.value;
  draw();
});
$("filter").addEventListener("input", ({ target }) => {
  setFilter(target.value);
  draw();
});
$("drawer").addEventListener("cancel", () => (ui.drawer = null));
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  ui.token = stored("sessionStorage", "token", $("token").value.trim());
  poll();
});
document.addEventListener("visibilitychange", poll);
prefersDark.addEventListener("change", draw);
addEventListener("resize", draw);
addEventListener("scroll", () => ($("tip").hidden = true));

draw();
poll();
