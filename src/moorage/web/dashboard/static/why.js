// Why a job waits, when it is expected to start, and what would start it sooner.

const CAUSES = new Map([
  ["gate", "Gated"],
  ["acl", "Access"],
  ["placement", "No queue"],
  ["quota", "Quota"],
  ["order", "In line"],
  ["gang", "Gang"],
  ["nodes", "Nodes"],
  ["numa", "NUMA"],
  ["volume", "Volume"],
  ["devices", "Devices"],
  ["preemption", "Starting"],
  ["error", "Error"],
]);
const OUTLOOKS = {
  never: ["Never", "bad"],
  not_yet: ["Not yet", "wait"],
  not_its_turn: ["Not its turn", "muted"],
};
const BASES = {
  limits: "if every job runs to its time limit",
  past_runs: "going by how long such jobs have run",
};
const LATE_SECONDS = 30;
const MOST_CAUSES_SHOWN = 5;
/** By pod, the questions about the open job. */
const whys = new Map();

function outlookChip(job, { kind, outlook } = causeOf(job)) {
  if (job.foreign) return chip("Not ours", "muted");
  return kind === "preemption" ? chip("Starting", "good") : chip(...OUTLOOKS[outlook]);
}

/** For a row that already names the job. */
const briefly = (name, { message }) =>
  message.startsWith(`gang ${name} `) ? message.slice(`gang ${name} `.length) : message;

/** A guess from past runs is marked with a tilde. */
function expected(time, basis) {
  const wait = time - now();
  if (wait < -LATE_SECONDS) return h("span.muted", `was due ${timeOf(time)}`);
  return h(
    "span",
    { title: `${timeOf(time, true)}, ${BASES[basis]}` },
    h("b", basis === "past_runs" && "~", wait < 2 ? "now" : `in ${span(wait)}`),
    wait >= 2 && h("span.muted.minor", ` ${timeOf(time)}`),
  );
}

function startOf(job) {
  if (job.lead?.start) return expected(job.lead.start, job.lead.basis);
  if (job.foreign || causeOf(job).outlook === "never") return h("span.muted", "–");
  if (!job.lead) return h("span.muted", { title: "The next forecast will have it" }, "…");
  return h("span.muted", { title: "The forecast found no start for it" }, "unknown");
}

function askWhy(pod, again = false) {
  if (!whys.has(pod))
    whys.set(pod, new Question("dashboard/why", { rest: ({ took }) => 15 + 30 * took }));
  return whys.get(pod).want({ pod }, again);
}

function remediesOf(job, wait, why, asked) {
  const again = live && h("button.link", does("retry", wait.pod), "Try again");
  if (!why) {
    if (asked?.busy) return h("p.muted", "Trying changes…");
    const note = live ? asked?.problem : "Not tried: ask moorage explain about this pod.";
    return h("p.muted", note, " ", again);
  }
  const some = why.pods.length < job.waiting;
  const remedy = ({ description, displaces_jobs, serves_others, verified_by }) => {
    const proof =
      verified_by === "plan"
        ? "It started in a whole plan with this change"
        : "With this change, it would start if it were next in the queue";
    return h(
      "li.remedy",
      { title: proof },
      glyph("M3 8.5l3.5 3.5 6.5-8"),
      description,
      some && h("span.muted", " · starts only ", few(why.pods)),
      serves_others && h("span.muted", " · the jobs ahead of it take their part first"),
      displaces_jobs.length > 0 && h("span.wait", " · displaces ", few(displaces_jobs)),
    );
  };
  const step = ({ description }) =>
    h("li.remedy", description, h("span.muted", " · then it could start in its turn"));
  const all = [why.remedies.map(remedy), why.first_steps.map(step)].flat();
  if (all.length) {
    const note = live
      ? "Each was tried on the scheduler’s own state, and undone. "
      : "Each was tried.";
    return [h("ul", all), h("p.muted.small", note, again)];
  }
  const needless = ["order", "preemption"].includes(why.cause.kind);
  return h("p.muted", needless ? "It only has to wait. " : "No small change was found. ", again);
}

function holdersOf(why) {
  const holders = why?.holders ?? [];
  const holder = ({ job, requests, why, reserving }) =>
    h(
      "li",
      h("a.link", toJob(job), job),
      h(
        "span.muted",
        ` ${reserving ? "" : mainAmount(requests)}`,
        why && `${reserving ? "" : " · "}${why}`,
      ),
    );
  const left = holders.length - 4;
  const more = left > 0 && h("li.muted", `and ${count(left)} more`);
  return holders.length > 0 && h("ul", holders.slice(0, 4).map(holder), more);
}

function whyOf(job) {
  const one = (wait) => {
    const asked = live && !job.foreign ? askWhy(wait.pod) : null;
    const why = wait.why ?? asked?.body;
    const cause = why?.cause ?? (job.waits.length > 1 ? wait.cause : causeOf(job));
    const which = [wait.pod, wait.pods > 1 && ` and ${count(wait.pods - 1)} more`];
    const miss = why?.nearest_miss;
    const kind = job.foreign ? "" : ` ${CAUSES.get(cause.kind) ?? cause.kind}`;
    return h(
      "div.why",
      { "data-key": wait.pod },
      facts([
        ["Pods", job.waits.length > 1 && which],
        ["Outlook", [outlookChip(job, cause), h("span.muted", kind)]],
        ["Cause", h("p.sentence", cause.message)],
        ["In use", why?.in_use],
        ["Held by", holdersOf(why)],
        ["Nearest miss", miss && [nodeLink(miss.node), `: ${miss.reasons.join("; ")}`]],
        ["To start it", !job.foreign && remediesOf(job, wait, why, asked)],
      ]),
    );
  };
  const left = job.waits.length - MOST_CAUSES_SHOWN;
  return [
    job.waits.slice(0, MOST_CAUSES_SHOWN).map(one),
    left > 0 && h("p.more", `Its other pods wait for ${count(left)} more causes.`),
  ];
}
