// Which view is drawn, and the controls.

/** By name in the address: the tab's label, what it draws, and the number on the tab. */
const VIEWS = new Map(
  [
    !live && ["effects", [isWhatIf() ? "Difference" : "Result", effectsView]],
    ["overview", ["Overview", () => null]],
    ["waiting", ["Waiting", lineView, (found) => lineOf(found).length]],
    live && ["timeline", ["Timeline", timelineView]],
    ["jobs", ["Jobs", jobsView, (found) => found.jobs.length]],
    live && ["usage", ["Usage", usageView]],
    ["preemptions", ["Preemptions", evictionsView, (found) => found.evictions.length]],
  ].filter(Boolean),
);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const ui = {
  theme: stored("localStorage", "theme"),
  folded: new Set(),
  help: false,
  typing: false,
};
const theme = () => ui.theme || (prefersDark.matches ? "dark" : "light");
const viewName = () => (VIEWS.has(place.view) ? place.view : isWhatIf() ? "effects" : "overview");
const map = new HeatMap($("map"), { point: showTip, open: (node) => act("node", node) });

// Drawing

function draw() {
  document.documentElement.dataset.theme = theme();
  if (link.pulse) questions.view.want();
  if ($("filter").value !== place.q) $("filter").value = place.q;
  const [main, stale] = [document.querySelector("main"), drawStatus()];
  const locked = link.trouble?.status === 401;
  [$("login").hidden, main.hidden, $("bar").hidden] = [!locked, locked || !view, locked || !view];
  if (main.hidden) return;
  main.classList.toggle("stale", stale);
  const [name, resources, found] = [viewName(), resourcesOf(view), search(view, place.q)];
  if (!resources.includes(place.resource)) place.resource = "";
  const inLine = view.waiting.length && ["overview", "waiting"].includes(name);
  if (inLine || name === "timeline" || place.job) questions.forecast.want();
  drawBar(name, resources, found);
  $("overview").hidden = name !== "overview";
  if (name === "overview") drawOverview(found);
  show($("page"), VIEWS.get(name)[1](found));
  drawDrawer();
}

function drawBar(current, resources, found) {
  const tab = ([name, [label, , tally]]) => {
    const number = tally?.(found);
    const attributes = {
      ...to({ view: name }),
      "aria-current": name === current ? "page" : undefined,
    };
    return h("a", attributes, label, number > 0 && h("span.tally", count(number)));
  };
  show($("tabs"), [...VIEWS].map(tab));
  const shown = resources.filter((name, n) => n < 5 || name === place.resource);
  show(
    $("resource"),
    segments("resource", [["", "Auto"], ...shown.map((name) => [name, nameOf(name)])]),
  );
  const more = `${counted(found.near, "more job")} with names that contain it`;
  show(
    $("hint"),
    found.near > 0 && [
      "Exactly this name. ",
      h("a.link", to({ q: `${found.text}*` }), `Show ${more}`),
    ],
  );
}

function drawDrawer() {
  const dialog = $("drawer");
  if (!place.job) whys.clear();
  if (!(ui.help || place.job || place.node)) return dialog.close();
  const content = ui.help
    ? helpDrawer()
    : place.job
      ? jobDrawer(place.job)
      : nodeDrawer(place.node);
  show(dialog, h("div", { "data-key": `${place.job} ${place.node}` }, content));
  $("tip").hidden = true;
  if (!dialog.open) dialog.showModal();
}

// Controls

const actions = {
  filter(q) {
    go({ q }, ui.typing); // what is typed in one go is one step back
    ui.typing = Boolean(q);
    limits.clear();
  },
  nextResource() {
    const all = ["", ...(view ? resourcesOf(view) : [])];
    go({ resource: all[(all.indexOf(place.resource) + 1) % all.length] });
  },
  view: (name) => go({ view: name }),
  node: (node) => go({ node, job: "" }),
  wide: () => go({ map: place.map ? "" : "large" }),
  fold: (path) => ui.folded.delete(path) || ui.folded.add(path),
  more: (list, { shown }) => limits.set(list, Math.min(3 * shown, 500 + +shown)),
  retry: (pod) => askWhy(pod, true),
  help: () => (ui.help = true),
  close: () => (ui.help ? (ui.help = false) : go({ job: "", node: "" })),
  theme: () => (ui.theme = stored("localStorage", "theme", theme() === "dark" ? "light" : "dark")),
  pause() {
    link.paused = live && !link.paused;
    takePulse();
  },
};
const KEYS = new Map(
  Object.entries({ r: "nextResource", m: "wide", p: "pause", t: "theme", "?": "help" }),
);

function act(action, ...values) {
  ui.typing &&= action === "filter";
  actions[action](...values);
  draw();
}

function moveInList(from, step) {
  const within = from.closest(".panel") ?? ($("overview").hidden ? $("page") : $("overview"));
  const rows = [...within.querySelectorAll("[data-row]")];
  const row = from.closest("li, tr")?.querySelector("[data-row]");
  const next = rows[row ? rows.indexOf(row) + step : 0];
  next?.focus();
  return Boolean(next);
}

function focusResults() {
  if (viewName() === "overview") $("map").focus();
  else moveInList($("page"), 0);
}

/** Returns whether the key was ours. */
function press({ key, target }) {
  const numbered = /^[1-9]$/.test(key) && [...VIEWS.keys()][key - 1];
  if (key === "Escape" && place.q) act("filter", "");
  else if (key === "Escape" && target === $("filter")) target.blur();
  else if (key === "Enter" && target === $("filter")) focusResults();
  else if (target.matches("input, select")) return false;
  else if (key === "/") $("filter").select();
  else if (numbered) {
    act("view", numbered);
    focusResults();
  } else if (key === "ArrowDown" || key === "ArrowUp")
    return Boolean(target.closest(".panel")) && moveInList(target, key === "ArrowUp" ? -1 : 1);
  else if (KEYS.has(key)) act(KEYS.get(key));
  else return false;
  return true;
}

document.addEventListener("keydown", (event) => {
  const taken = event.ctrlKey || event.metaKey || event.altKey || $("drawer").open;
  if (!event.defaultPrevented && !taken && press(event)) event.preventDefault();
});
document.addEventListener("click", ({ target }) => {
  const control = target.closest("[data-action]");
  if (control) act(control.dataset.action, control.dataset.value, control.dataset);
  else if (target === $("drawer")) act("close"); // the backdrop
});
document.addEventListener("click", (event) => {
  // Left to the browser, a link within the page would also take the focus away.
  const anchor = event.target.closest("a[href^='#']");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (anchor.getAttribute("href") !== addressWith({})) history.pushState(null, "", anchor.href);
  followAddress();
});
document.addEventListener("change", ({ target }) => {
  if (!target.dataset.choice) return;
  go({ [target.dataset.choice]: target.value });
  draw();
});

function followAddress() {
  const before = place;
  [place, ui.typing, ui.help] = [readAddress(), false, false];
  if (before.view !== place.view) limits.clear();
  draw();
}

addEventListener("popstate", followAddress);
$("filter").addEventListener("input", ({ target }) => act("filter", target.value));
$("drawer").addEventListener("cancel", () => act("close"));
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  link.token = stored("sessionStorage", "token", $("token").value.trim());
  takePulse();
});
document.addEventListener("visibilitychange", takePulse);
prefersDark.addEventListener("change", draw);
addEventListener("resize", draw);
addEventListener("scroll", () => ($("tip").hidden = true));

draw();
takePulse();
