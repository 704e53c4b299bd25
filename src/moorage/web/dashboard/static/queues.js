// The queue tree.

/** The tightest maximum of the queue and its ancestors, or else what the cluster has. */
function ceilingOf(view, byPath, queue, resource) {
  let most = Infinity;
  for (let each = queue; each; each = each.depth && byPath.get(each.path.replace(/\.[^.]*$/, ""))) {
    if (Object.hasOwn(each.max, resource)) most = Math.min(most, each.max[resource]);
  }
  // A quota such as `nvidia.com/gpu@H100` is of part of a resource.
  return most < Infinity ? most : amountIn(view.capacity, resource.split("@")[0]);
}

/** The tightest, and every one that it borrows. */
function resourcesShown(byPath, queue) {
  if (place.resource) return [place.resource];
  const bounded = Object.keys({ ...queue.guaranteed, ...queue.max });
  const pressure = (name) =>
    amountIn(queue.used, name) / (ceilingOf(view, byPath, queue, name) || 1);
  const candidates = bounded.length ? bounded : [...resourcesOf(view), "pods"];
  const tightest = candidates.reduce((a, b) => (pressure(b) > pressure(a) ? b : a));
  const borrows = (name) =>
    amountIn(queue.used, name) > (amountIn(queue.guaranteed, name) || Infinity);
  return [...new Set([...bounded.filter(borrows), tightest])];
}

function queueBar(byPath, queue, resource) {
  const [used, pending, guaranteed] = [queue.used, queue.pending, queue.guaranteed].map((each) =>
    amountIn(each, resource),
  );
  const most = ceilingOf(view, byPath, queue, resource);
  const within = Math.min(used, most);
  const own = guaranteed ? Math.min(within, guaranteed) : within;
  const { unit, write } = scaleOf(resource, Math.max(most, used));
  const parts = [
    ["in-use", own],
    ["on-loan", within - own],
    ["too-much", used - within],
    ["wanted", pending],
  ];
  const notes = [
    guaranteed > 0 && used <= guaranteed && `${write(guaranteed)} guaranteed`,
    guaranteed > 0 &&
      used > guaranteed &&
      h("span.borrowed", `${write(used - guaranteed)} borrowed`),
    pending > 0 && h("span.wait", `${write(pending)} pending`),
  ];
  return [
    h(
      "p.figures",
      h(
        "span",
        h(`b.${used > most ? "bad" : ""}`, write(used)),
        h("span.muted", ` of ${write(most)} ${unit}`),
      ),
      h("span.muted.clip", joined(notes, " · ")),
    ),
    bar(Math.max(most, used), parts, guaranteed),
  ];
}

function queueRow(byPath, queue) {
  const name = view.has_queues ? queue.path.split(".").pop() : queue.path;
  const open = {
    "aria-expanded": !ui.folded.has(queue.path),
    "aria-label": `Queues in ${queue.path}`,
  };
  const only = to({ q: place.q === queue.path ? "" : queue.path });
  return h(
    "li.queue",
    { "data-key": queue.path },
    h(
      "div.path",
      { "--depth": view.has_queues ? queue.depth : -1.5 },
      !queue.leaf && h("button.icon", { ...does("fold", queue.path), ...open }, chevron()),
      h("a.clip", { ...only, "data-row": "", title: `Show only ${queue.path}` }, name),
      queue.notes.map((note) => chip(note, note === "draining" ? "wait" : "muted")),
    ),
    h(
      "div",
      resourcesShown(byPath, queue).map((resource) => queueBar(byPath, queue, resource)),
    ),
  );
}

function queuesPanel(found) {
  const byPath = new Map(view.queues.map((queue) => [queue.path, queue]));
  const named = [...byPath.keys()].filter((path) => found.record(lineage(lower(path))));
  const used = new Set(found.jobs.map((job) => (view.has_queues ? job.queue : job.namespace)));
  const wanted = new Set([...named, ...used].flatMap(lineage));
  const unfolded = (queue) =>
    !lineage(queue.path)
      .slice(0, -1)
      .some((path) => ui.folded.has(path));
  const shown = view.queues.filter((queue) => wanted.has(queue.path) && unfolded(queue));
  const [rows, more] = paged("queues", shown, FIRST_ROWS.queues);
  const note = view.has_queues ? "use against guarantee and maximum" : "no queues are configured";
  return [
    head(view.has_queues ? "Queues" : "Namespaces", note),
    rows.length
      ? h(
          "ul",
          rows.map((queue) => queueRow(byPath, queue)),
        )
      : empty("No pods yet."),
    more,
    h(
      "div.legend",
      key("in-use", "In use"),
      view.has_queues && key("on-loan", "Borrowed"),
      key("wanted", "Pending"),
      view.has_queues && key("mark", "Guarantee"),
    ),
  ];
}
