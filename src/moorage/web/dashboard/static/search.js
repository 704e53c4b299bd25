// The filter. A word that is the whole name of something matches that alone, so `job-1` is not
// `job-10`. Any other word matches the names that contain it, and all words must match.

const lineage = (path) => path.split(".").map((_, n, parts) => parts.slice(0, n + 1).join("."));
const lower = (text) => text.toLowerCase();
const bothNames = (name) => (name.includes("/") ? [name, splitName(name)[1]] : [name]);

function termsOfJob(job) {
  const { name, short, namespace, user, kind, queue, pods, owners } = job;
  return (job.terms ??= [name, short, namespace, user, kind, ...lineage(queue), ...pods, ...owners]
    .filter(Boolean)
    .map(lower));
}

function termsOfEviction({ job, queue, user, by, pods }) {
  const names = [job, by, ...pods].flatMap(bothNames);
  return [...names, splitName(job)[0], user, ...lineage(queue)].filter(Boolean).map(lower);
}

/** Whether this is all of a name that the view has. */
function isWhole(view, word) {
  return (
    view.nodes.names.includes(word) ||
    view.queues.some((queue) => lower(queue.path) === word) ||
    view.jobs.some((job) => hasName(job, word)) ||
    view.evictions.some((each) => termsOfEviction(each).includes(word))
  );
}

/** A pod's name is kept without its namespace, which a word may have. */
function hasName(job, word) {
  const own = word.startsWith(`${job.namespace}/`) && word.slice(job.namespace.length + 1);
  return termsOfJob(job).includes(word) || (own && [job.pods, job.owners].flat().includes(own));
}

function labelled({ labels, names }, word) {
  const [key, value] = [word.slice(0, word.indexOf("=")), word.slice(word.indexOf("=") + 1)];
  const nodes = new Set();
  for (const [label, { values, of }] of Object.entries(labels)) {
    if (lower(label) !== key && !lower(label).endsWith(`/${key}`)) continue;
    const hits = values.map((each) => value === "*" || lower(each) === value);
    names.forEach((_, node) => hits[of[node] ?? 0] && nodes.add(node));
  }
  return nodes;
}

/** What one word matches. `nodes` are those that it names itself. */
function wordFor(view, word) {
  const whole = isWhole(view, word);
  const part = word.replace(/^\*|\*$/g, "");
  const fits = (terms) => (whole ? terms.includes(word) : terms.some((t) => t.includes(part)));
  const { names } = view.nodes;
  const nodes =
    word.includes("=") && !whole
      ? labelled(view.nodes, word)
      : new Set([...names.keys()].filter((node) => fits([names[node]])));
  const nodeNames = new Set([...nodes].map((node) => names[node]));
  const inFull = (job) => part.includes("/") && fits(job.pods.map((p) => `${job.namespace}/${p}`));
  const named = (job) => (whole ? hasName(job, word) : fits(termsOfJob(job)) || inFull(job));
  return {
    whole,
    nodes,
    names: named,
    job: (job) => named(job) || nodesOf(job).some((node) => nodes.has(node)),
    record: (terms, where) => fits(terms) || where.some((name) => nodeNames.has(name)),
  };
}

const nodesOf = (job) => (job.reserved ? [...job.nodes, ...job.reserved] : job.nodes);

/**
 * `jobs` and `evictions` are those that match, and `lit` the nodes, or null for all. `record` tests
 * anything else by its names and its nodes' names.
 */
function search(view, typed) {
  const text = lower(typed.trim());
  if (view.found?.text === text) return view.found;
  // A user's name may have spaces.
  const parts = !text ? [] : text.includes(" ") && isWhole(view, text) ? [text] : text.split(/\s+/);
  const words = parts.map((word) => wordFor(view, word));
  const record = (terms, where = []) => words.every((word) => word.record(terms, where));
  const jobs = view.jobs.filter((job) => words.every((word) => word.job(job)));
  const lit = new Set();
  for (const node of words[0]?.nodes ?? [])
    if (words.every((w) => w.nodes.has(node))) lit.add(node);
  for (const job of text ? jobs : []) {
    // Of a job that matches by where it runs, only those nodes.
    const places = words.filter((word) => !word.names(job));
    for (const node of nodesOf(job)) if (places.every((w) => w.nodes.has(node))) lit.add(node);
  }
  const exact = words.length === 1 && words[0].whole;
  return (view.found = {
    text,
    jobs,
    record,
    lit: text ? lit : null,
    evictions: view.evictions.filter((each) => !text || record(termsOfEviction(each), each.nodes)),
    near: exact ? view.jobs.filter(wordFor(view, `${text}*`).job).length - jobs.length : 0,
  });
}
