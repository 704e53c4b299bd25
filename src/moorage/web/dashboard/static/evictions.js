// Who gave way to whom.

const EVICTIONS_IN_OVERVIEW = 3;
const ON_STANDBY =
  "A standby makes no decisions, so it does not know who was preempted. Ask the leader.";

function evictionRow({ time, job, queue, user, by, reason, state, error, pods, nodes }) {
  const verbs = {
    done: by ? "gave way to" : "had to leave",
    asked: by ? "is being evicted for" : "is being evicted",
    refused: by ? "could not be evicted for" : "could not be evicted",
  };
  const which = h("span", { title: printable(pods.join(", ")) }, counted(pods.length, "pod"));
  const where = [" on ", few([...new Set(nodes)], nodeLink)];
  return h(
    "li",
    { "data-key": `${time} ${pods[0]}` },
    h(
      "p.chips",
      jobLink(job),
      h(`span.${state === "refused" ? "bad" : "muted"}`, ` ${verbs[state]} `),
      by && h("a", toJob(by), fullName(by)),
    ),
    h("span.muted.small.number", time > 0 && `${span(now() - time)} ago`),
    h("p.muted.small", joined([[which, where], queue, user, reason], " · ")),
    state === "refused" && h("p.bad.small", `The eviction failed: ${error}`),
  );
}

function noEvictions() {
  if (view.source.role === "standby") return h("p.empty", ON_STANDBY);
  return empty(
    live
      ? "Nobody has been preempted since this scheduler began to lead."
      : "This plan evicts nobody.",
  );
}

function evictionsView({ evictions, text }) {
  const [rows, more] = paged("evictions", evictions);
  const done = sum(evictions, (each) => (each.state === "done" ? each.pods.length : 0));
  const older = text ? 0 : view.evicted - done;
  return panel(
    "preemptions",
    "Preemptions",
    head(
      "Preemptions",
      rows.length > 0 && `${counted(done, "pod")} evicted${live ? ", the newest first" : ""}`,
    ),
    rows.length ? h("ul.events", rows.map(evictionRow)) : noEvictions(),
    more,
    older > 0 &&
      h(
        "p.note",
        `${counted(older, "earlier pod")} are no longer listed; their jobs’ stories have them.`,
      ),
  );
}

function latestEvictions({ evictions }) {
  const all = h("a.link.small", to({ view: "preemptions" }), `All ${count(evictions.length)}`);
  const rows = evictions.slice(0, EVICTIONS_IN_OVERVIEW);
  return panel(
    "latest",
    "Preemptions",
    head("Preemptions", "", rows.length > 0 && all),
    rows.length ? h("ul.events", rows.map(evictionRow)) : noEvictions(),
  );
}
