// Whether what the page shows can be trusted.

const ROLES = {
  active: ["Live", "good"],
  standby: ["Standby", "muted"],
  shadow: ["Shadow", "borrowed"],
  plan: ["Plan", "accent"],
};
const PATIENCE_SECONDS = 10;

/** The chip's text and tone, and why the page is stale if it is. */
function condition() {
  const { trouble, pulse, trueAt } = link;
  if (trouble?.status === 401) return ["Locked", "muted"];
  if (trouble?.status === 503) return ["Not ready", "wait", trouble.message];
  if (trouble) return ["Unreachable", "bad", trouble.message];
  if (pulse?.problem)
    return ["Cut off", "bad", `The scheduler cannot follow the API server: ${pulse.problem}`];
  if (link.paused) return ["Paused", "wait"];
  if (questions.view.problem) return ["Behind", "wait", questions.view.problem];
  if (live && view && now() - trueAt > 2 * viewRest() + PATIENCE_SECONDS)
    return ["Behind", "wait", "It is catching up. While the scheduler is busy, that takes longer."];
  return view ? ROLES[view.source.role] : ["Connecting", "muted"];
}

/** Returns whether the page is stale. */
function drawStatus() {
  const [word, tone, stale] = condition();
  const at = view && live && clockOf(link.trueAt || view.time, true);
  show(
    $("status"),
    chip(word, tone),
    view &&
      h(
        "span.muted.clip",
        live ? [h("span.minor", `${view.source.name} · `), at] : view.source.name,
      ),
  );
  $("pause").hidden = !live;
  $("pause").ariaPressed = link.paused;
  const waiting = view?.waiting.length && `${count(view.waiting.length)} waiting`;
  document.title = ["Moorage", stale ? word : waiting].filter(Boolean).join(" · ");
  const banner = (lead, ...rest) => h("p.banner", h("b", lead), rest);
  const refusals = view?.configuration.reloads.filter((each) => each.problem) ?? [];
  const stuck = view?.jobs.filter((job) => refusalsOf(job).length) ?? [];
  show(
    $("banners"),
    stale && banner(view ? "This is not up to date. " : "There is nothing to show yet. ", stale),
    !view && word === "Connecting" && h("p.empty", "Reading the cluster…"),
    refusals.map(({ source, problem }) =>
      banner(`The last edit of ${SOURCES[source]} was refused, and nothing changed. `, problem),
    ),
    stuck.length > 0 &&
      banner(
        "Evictions are failing. ",
        few(stuck, (job) => h("a.link", toJob(job.id), job.name)),
      ),
  );
  show(
    $("login-note"),
    link.token
      ? "That token was refused."
      : "Give the one in moorage run’s --token-file, or on the HTTPS port a Kubernetes token.",
  );
  return Boolean(stale);
}
