// Axes, and amounts by team stacked over time.

const TEAM_COLOURS = 8;
const TICK_SECONDS = [
  ...[10, 30],
  ...[1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60),
  ...[1, 2, 3, 6, 12, 24, 48, 120, 168, 336, 720, 2160].map((hours) => hours * 3600),
];
const OTHERS = "all others";

/** Where a time lies between two others, for CSS. */
const along = (time, [from, until]) =>
  `${Math.min(Math.max((100 * (time - from)) / (until - from), 0), 100).toFixed(2)}%`;

function ticks(period, room) {
  const [from, until] = period;
  const wanted = (until - from) / Math.max(2, Math.min(room / 110, 10));
  const step = TICK_SECONDS.find((seconds) => seconds >= wanted) ?? wanted;
  const offset = 60 * new Date(from * 1000).getTimezoneOffset();
  const found = [];
  for (let at = Math.ceil((from - offset) / step) * step + offset; at < until; at += step) {
    const midnight = step >= 86400 || (at - offset) % 86400 === 0;
    const label = midnight ? dayOf(at) : clockOf(at, step < 60);
    const inside = Math.abs((at - from) / (until - from) - 0.5) < 0.47;
    if (inside) found.push(h("span", { "--at": along(at, period) }, label));
  }
  return h("div.ticks", { "aria-hidden": true }, found);
}

/** A function from a team to its colour. The largest get one each, in the order of their names. */
function palette(teams) {
  const chosen = teams.slice(0, TEAM_COLOURS).sort(byName);
  return (team) => `team-${chosen.includes(team) ? chosen.indexOf(team) : "other"}`;
}

/** `series` are [team, amounts], the largest first. Those without a colour become one. */
function withOthers(series) {
  const rest = series.slice(TEAM_COLOURS);
  if (!rest.length) return series;
  const others = rest[0][1].map((_, n) => sum(rest, ([, amounts]) => amounts[n]));
  return [...series.slice(0, TEAM_COLOURS), [OTHERS, others]];
}

/** Each amount holds from its edge to the next. `most` is drawn as a line, if it is given. */
function stacked({ edges, series, colour, resource, most, label }) {
  const period = [edges[0], edges.at(-1)];
  const totals = edges.slice(1).map((_, n) => sum(series, ([, amounts]) => amounts[n]));
  const top = Math.max(most, ...totals) || 1;
  const x = (n) => parseFloat(along(edges[n], period));
  const outline = (heights) =>
    heights.flatMap((height, n) =>
      [n, n + 1].map((edge) => `${x(edge)},${(100 - (100 * height) / top).toFixed(2)}`),
    );
  let below = totals.map(() => 0);
  const bands = series.map(([team, amounts]) => {
    const [floor, above] = [below, below.map((height, n) => height + amounts[n])];
    below = above;
    const points = [...outline(above), ...outline(floor).reverse()].join(" ");
    return h(`polygon.${colour(team)}`, { points });
  });
  const tell = (total, n) => {
    const parts = series.filter(([, amounts]) => amounts[n] > 0).reverse();
    const lines = parts.map(([team, amounts]) => `${team}: ${quantity(resource, amounts[n])}`);
    const title = [`${timeOf(edges[n], true)} · ${quantity(resource, total)}`, ...lines];
    return h("i", { "--size": `${x(n + 1) - x(n)}%`, title: title.map(printable).join("\n") });
  };
  const level = (amount, text) =>
    h("span.level", { "--at": `${(100 * amount) / top}%` }, h("span", text));
  return h(
    "div.chart",
    { role: "img", "aria-label": label },
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, bands),
    level(most || top, `${most ? "all " : ""}${quantity(resource, most || top)}`),
    level((most || top) / 2, quantity(resource, (most || top) / 2)),
    h("div.columns", totals.map(tell)),
  );
}
