// The queue tree.

/** The tightest maximum of the queue and its ancestors, or else what the cluster has. */
function ceilingOf(view, byPath, queue, resource) {
  let most = Infinity;
  for (let each = queue; each; each = each.depth && byPath.get(each.path.replace(/\.[^.]*$/, ""))) {
    if (Object.hasOwn(each.max, resource)) most = Math.min(most, each.max[resource]);
  }
  return most < Infinity ? most : amountIn(view.capacity, resource);
}

function queueRow(view, ui, byPath, queue) {
  const bounded = Object.keys({ ...queue.guaranteed, ...queue.max });
  const pressure = (name) =>
    amountIn(queue.used, name) / (ceilingOf(view, byPath, queue, name) || 1);
  const candidates = bounded.length ? bounded : [...resourcesOf(view), "pods"];
  const resource = ui.resource || candidates.reduce((a, b) => (pressure(b) > pressure(a) ? b : a));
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
    guaranteed > 0 && `${write(guaranteed)} guaranteed`,
    pending > 0 && h("span.wait", `${write(pending)} pending`),
  ].filter(Boolean);
  const name = view.has_queues ? queue.path.split(".").pop() : queue.path;
  const open = {
    "aria-expanded": !ui.folded.has(queue.path),
    "aria-label": `Queues in ${queue.path}`,
  };
  const filter = view.has_queues ? queue.path : `${queue.path}/`;
  return h(
    "li.queue",
    { "data-key": queue.path },
    h(
      "div.name",
      { "--depth": view.has_queues ? queue.depth : -1.5 },
      !queue.leaf && h("button.icon", { ...does("fold", queue.path), ...open }, chevron()),
      h(
        "button.clip",
        { ...does("filter", filter), "data-row": "", title: `Show only ${queue.path}` },
        name,
      ),
      queue.notes.map((note) => chip(note, note === "draining" ? "wait" : "muted")),
    ),
    h(
      "div",
      h(
        "p.figures",
        h(
          "span",
          h(`b.${used > most ? "bad" : ""}`, write(used)),
          h("span.muted", ` of ${write(most)} ${unit}`),
        ),
        h(
          "span.muted.clip",
          notes.map((note, n) => [n > 0 && " · ", note]),
        ),
      ),
      bar(Math.max(most, used), parts, guaranteed),
    ),
  );
}

function queuesPanel(view, ui, jobs) {
  const byPath = new Map(view.queues.map((queue) => [queue.path, queue]));
  const lineage = (path) => path.split(".").map((_, n, parts) => parts.slice(0, n + 1).join("."));
  const named = view.queues.map((queue) => queue.path).filter((path) => mentions(ui, path));
  const used = jobs.map((job) => (view.has_queues ? job.queue : job.namespace));
  const wanted = new Set([...named, ...used].flatMap(lineage));
  const unfolded = (queue) =>
    !lineage(queue.path)
      .slice(0, -1)
      .some((path) => ui.folded.has(path));
  const [rows, more] = paged(
    ui,
    "queues",
    view.queues.filter((q) => wanted.has(q.path) && unfolded(q)),
  );
  const note = view.has_queues ? "use against guarantee and maximum" : "no queues are configured";
  return [
    head(view.has_queues ? "Queues" : "Namespaces", note),
    rows.length
      ? h(
          "ul",
          rows.map((queue) => queueRow(view, ui, byPath, queue)),
        )
      : empty(ui, "No pods yet."),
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
