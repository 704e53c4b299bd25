// The nodes, drawn on a canvas: a cell for each, in blocks by the value of a label.

const RAMPS = {
  light: [
    [232, 241, 244],
    [169, 219, 222],
    [79, 184, 192],
    [16, 130, 156],
    [20, 62, 110],
  ],
  dark: [
    [30, 43, 56],
    [25, 82, 104],
    [24, 134, 150],
    [74, 190, 184],
    [198, 238, 176],
  ],
};
const INKS = {
  light: { text: "#15212d", muted: "#586777", line: "#cdd5de", panel: "#fff", bad: "#d93a45" },
  dark: { text: "#e5ecf2", muted: "#93a3b4", line: "#354455", panel: "#141c25", bad: "#ff6b72" },
};
const [HELD_INK, RESERVED_INK] = ["#e8a028", "#9b85ff"];
// Width, height and gap, the largest first. The wide ones have room for text.
const CELLS = [
  [148, 66, 6],
  [118, 58, 6],
  [92, 50, 5],
  [76, 44, 4],
  ...[34, 28, 23, 19, 16, 13].map((side) => [side, side, 3]),
  ...[11, 9].map((side) => [side, side, 2]),
  ...[8, 7, 6, 5].map((side) => [side, side, 1]),
];
const MARGIN = 4;
const TITLE_HEIGHT = 22;
const BLOCK_GAP = 14;
const NARROWEST_BLOCK = 124;
// With more blocks than this, as with racks, each is a tile and not a strip.
const MOST_STRIPS = 12;

function shade(theme, share) {
  const ramp = RAMPS[theme];
  const at = Math.min(Math.max(share, 0), 1) * (ramp.length - 1);
  const low = Math.min(Math.floor(at), ramp.length - 2);
  const mixed = ramp[low].map((c, i) => Math.round(c + (ramp[low + 1][i] - c) * (at - low)));
  return `rgb(${mixed.join(" ")})`;
}

/** Of each node: the share in use, or -1 if it has none, and the resource that the share is of. */
function loadsOf(nodes, resources) {
  return nodes.names.map((_, node) => {
    let load = { share: -1, resource: "" };
    for (const resource of resources) {
      const most = nodes.allocatable[resource][node];
      const share = most ? nodes.requested[resource][node] / most : -1;
      if (share > load.share) load = { share, resource };
    }
    return load;
  });
}

function blocksOf(nodes, loads, grouping, fullestFirst) {
  const titles = grouping ? [...grouping.values.map((value) => value || "(set)"), ""] : [null];
  const blocks = titles.map((title) => ({ title, members: [] }));
  nodes.inOrder ??= [...nodes.names.keys()].sort((a, b) => byName(nodes.names[a], nodes.names[b]));
  const order = [...nodes.inOrder];
  if (fullestFirst) order.sort((a, b) => loads[b].share - loads[a].share);
  for (const node of order) blocks.at(grouping ? grouping.of[node] : 0).members.push(node);
  return blocks
    .filter(({ members }) => members.length)
    .sort((a, b) => !a.title - !b.title || byName(a.title, b.title));
}

/** Blocks flow like words: a small one shares a shelf, and a large one takes the whole width. */
function shelve(blocks, width, cell) {
  const [w, h, gap] = cell;
  const across = Math.max(1, Math.floor((width - 2 * MARGIN + gap) / (w + gap)));
  let [x, y, bottom] = [MARGIN, MARGIN, 0];
  const placed = blocks.map((block) => {
    const size = block.members.length;
    const squat = Math.max(Math.floor((NARROWEST_BLOCK + gap) / (w + gap)), Math.sqrt(2 * size));
    const wanted = blocks.length > MOST_STRIPS ? Math.min(size, Math.ceil(squat)) : size;
    const columns = Math.max(1, Math.min(across, wanted));
    const wide = Math.max(columns * (w + gap) - gap, NARROWEST_BLOCK);
    if (x > MARGIN && x + wide > width - MARGIN) [x, y] = [MARGIN, bottom + BLOCK_GAP / 2];
    const top = y + (block.title === null ? 0 : TITLE_HEIGHT);
    const shelved = { ...block, x, top, wide, columns };
    bottom = Math.max(bottom, top + Math.ceil(block.members.length / columns) * (h + gap) - gap);
    x += wide + BLOCK_GAP;
    return shelved;
  });
  return { blocks: placed, cell, height: bottom + MARGIN };
}

/** Widens cells that hold text for as long as that needs no more rows. */
function stretched(layout, blocks, width) {
  const [least, h, gap] = layout.cell;
  for (let w = least + 2; least > h && w <= 1.7 * least; w += 2) {
    const wider = shelve(blocks, width, [w, h, gap]);
    if (wider.height > layout.height || w > width - 2 * MARGIN) break;
    layout = wider;
  }
  return layout;
}

class HeatMap {
  /** `point` hears of the node under the pointer or the keyboard's cursor; `open`, of a choice. */
  constructor(canvas, { point, open }) {
    this.canvas = canvas;
    this.point = point;
    this.spots = [];
    this.cursor = null;
    this.pointing = false;
    canvas.addEventListener("pointermove", (event) => this.moveTo(this.spotAt(event)));
    canvas.addEventListener("pointerleave", () => this.moveTo(undefined));
    canvas.addEventListener("blur", () => this.moveTo(undefined));
    canvas.addEventListener("focus", () => {
      if (canvas.matches(":focus-visible")) this.moveTo(this.current ?? this.spots[0], true);
    });
    canvas.addEventListener("click", (event) => {
      const spot = this.spotAt(event);
      if (spot) open(spot.name);
    });
    canvas.addEventListener("keydown", (event) => {
      const next = this.step(event.key);
      if (next) this.moveTo(next, true);
      else if (["Enter", " "].includes(event.key) && this.current) open(this.current.name);
      else return;
      event.preventDefault();
    });
  }

  get current() {
    return this.spots.find((spot) => spot.name === this.cursor);
  }

  /** `lit` is the set of nodes that match the filter, or null for all. */
  show({ nodes, reservedFor, loads, grouping, fullestFirst, lit, theme, height }) {
    const width = this.canvas.clientWidth;
    const blocks = blocksOf(nodes, loads, grouping, fullestFirst);
    // Many blocks need scrolling whatever their cells, so those may as well be easy to hit.
    for (const cell of CELLS.filter(([side]) => side >= 9 || blocks.length <= MOST_STRIPS)) {
      this.layout = shelve(blocks, width, cell);
      if (this.layout.height <= height) break;
    }
    this.layout = stretched(this.layout, blocks, width);
    const [w, h, gap] = this.layout.cell;
    const held = new Set(nodes.held);
    this.spots = this.layout.blocks.flatMap((block) =>
      block.members.map((node, place) => ({
        node,
        ...loads[node],
        name: nodes.names[node],
        x: block.x + (place % block.columns) * (w + gap),
        y: block.top + Math.floor(place / block.columns) * (h + gap),
        unusable: nodes.unusable[node],
        reserved: reservedFor.has(node),
        held: held.has(node),
        lit: !lit || lit.has(node),
      })),
    );
    Object.assign(this, { theme, loads, width, filtered: Boolean(lit) });
    this.picture = this.paint();
    this.moveTo(this.pointing ? this.current : undefined);
  }

  /** Once for each view, so that moving the cursor only copies a picture. */
  paint() {
    const { canvas, layout, width } = this;
    const picture = document.createElement("canvas");
    const ratio = (this.ratio = Math.min(devicePixelRatio, 16000 / layout.height));
    canvas.width = picture.width = Math.max(1, Math.round(width * ratio));
    canvas.height = picture.height = Math.max(1, Math.round(layout.height * ratio));
    const pen = picture.getContext("2d");
    const family = getComputedStyle(canvas).fontFamily;
    pen.scale(ratio, ratio);
    const write = (text, x, y, room, font, ink) => {
      [pen.font, pen.fillStyle] = [`${font} ${family}`, ink];
      const whole = printable(text).slice(-260);
      let shown = whole;
      // Nodes differ at the ends of their names.
      for (let cut = 1; pen.measureText(shown).width > room && cut < whole.length; cut++) {
        shown = `…${whole.slice(cut)}`;
      }
      pen.fillText(shown, x, y);
      return pen.measureText(shown).width;
    };
    for (const block of layout.blocks) if (block.title !== null) this.paintTitle(block, write);
    for (const spot of this.spots) this.paintCell(pen, spot, write);
    return picture;
  }

  paintTitle({ title, members, x, top, wide }, write) {
    const inks = INKS[this.theme];
    const shares = members.map((node) => this.loads[node].share).filter((share) => share >= 0);
    const mean = shares.length ? percent(shares.reduce((a, b) => a + b) / shares.length) : "";
    const taken = write(title || "No label", x, top - 7, wide - 40, "600 12px", inks.text) + 7;
    const size = wide - taken > 150 ? counted(members.length, "node") : "";
    write([size, mean].filter(Boolean).join(" · "), x + taken, top - 7, 200, "12px", inks.muted);
  }

  paintCell(pen, { x, y, name, share, resource, unusable, reserved, held, lit }, write) {
    const [w, h] = this.layout.cell;
    const inks = INKS[this.theme];
    const radius = h < 9 ? 0 : Math.min(h / 6, 7);
    pen.globalAlpha = lit ? 1 : 0.13;
    pen.beginPath();
    const out = unusable && unusable !== "cordoned";
    if (share < 0 || out) {
      pen.roundRect(x + 0.5, y + 0.5, w - 1, h - 1, radius);
      [pen.strokeStyle, pen.lineWidth] = [out ? inks.bad : inks.line, 1];
      pen.stroke();
    } else {
      pen.roundRect(x, y, w, h, radius);
      pen.fillStyle = share > 1 ? inks.bad : shade(this.theme, share);
      pen.fill();
      if (lit && this.filtered) {
        [pen.strokeStyle, pen.lineWidth] = [inks.muted, 1]; // or an idle match would not show
        pen.stroke();
      }
    }
    const side = w > h ? 12 : h;
    const [left, top] = w > h ? [x + w - 19, y + 6] : [x, y];
    if (unusable) {
      pen.beginPath();
      pen.rect(left + 0.75, top + 0.75, side - 1.5, side - 1.5);
      pen.moveTo(left + 1, top + side - 1);
      pen.lineTo(left + side - 1, top + 1);
      if (out) {
        pen.moveTo(left + 1, top + 1);
        pen.lineTo(left + side - 1, top + side - 1);
      }
      [pen.strokeStyle, pen.lineWidth] = [inks.bad, 1.5];
      pen.stroke();
    } else if (held) {
      pen.beginPath();
      pen.arc(left + side / 2, top + side / 2, Math.min(side / 2, 4.5), 0, 2 * Math.PI);
      pen.fillStyle = HELD_INK;
      pen.fill();
    } else if (reserved) {
      const [half, reach] = [side / 2, Math.min(side / 2, 5.5)];
      pen.beginPath();
      pen.moveTo(left + half, top + half - reach);
      pen.lineTo(left + half + reach, top + half);
      pen.lineTo(left + half, top + half + reach);
      pen.lineTo(left + half - reach, top + half);
      pen.closePath();
      [pen.fillStyle, pen.strokeStyle, pen.lineWidth] = [RESERVED_INK, inks.panel, h < 9 ? 0.5 : 1];
      pen.fill();
      pen.stroke();
    }
    if (w === h) return;
    const onDark = this.theme === "light" ? share > 0.66 : share < 0.56;
    const ink = share < 0 || out ? inks.muted : onDark ? "#fff" : "#0c1a24";
    const inset = h > 55 ? 10 : 7;
    const host = /^[\d.]+$/.test(name) ? name : name.split(".")[0];
    const marked = unusable || held || reserved ? 14 : 0;
    write(host, x + inset, y + inset + 10, w - 2 * inset - marked, "500 11.5px", ink);
    const base = y + h - inset - 1;
    if (out) return void write(UNUSABLE[unusable], x + inset, base, w, "600 12px", inks.bad);
    const font = `600 ${h > 55 ? 17 : 14}px`;
    const taken = write(share < 0 ? "–" : percent(share), x + inset, base, w, font, ink) + 5;
    const fits = 7 * nameOf(resource).length <= w - inset - taken - 3;
    if (share > 0 && fits) write(nameOf(resource), x + inset + taken, base, w, "11px", ink);
  }

  spotAt({ offsetX, offsetY }) {
    const [w, h, gap] = this.layout.cell;
    const within = (at, start, size) => at >= start - gap / 2 && at < start + size + gap / 2;
    return this.spots.find((spot) => within(offsetY, spot.y, h) && within(offsetX, spot.x, w));
  }

  step(key) {
    const { spots } = this;
    const from = this.current ?? spots[0];
    if (!from) return undefined;
    const vertical = (sign, least) => {
      const far = (spot) =>
        Math.abs(sign * (spot.y - from.y) - least) * 1e4 + Math.abs(spot.x - from.x);
      const beyond = spots.filter((spot) => sign * (spot.y - from.y) > 0);
      return beyond.reduce(
        (best, spot) => (far(spot) < far(best) ? spot : best),
        beyond[0] ?? from,
      );
    };
    const at = spots.indexOf(from);
    const [before, after] = [spots.slice(0, at), spots.slice(at + 1)];
    const moves = {
      ArrowLeft: () => before.findLast((spot) => spot.lit) ?? from,
      ArrowRight: () => after.find((spot) => spot.lit) ?? from,
      ArrowUp: () => vertical(-1, 0),
      ArrowDown: () => vertical(1, 0),
      PageUp: () => vertical(-1, 100),
      PageDown: () => vertical(1, 100),
      Home: () => spots.find((spot) => spot.lit) ?? from,
      End: () => spots.findLast((spot) => spot.lit) ?? from,
    };
    return Object.hasOwn(moves, key) ? moves[key]() : undefined;
  }

  moveTo(spot, byKeyboard = false) {
    const { canvas, ratio } = this;
    if (!this.picture) return;
    const pen = canvas.getContext("2d");
    pen.resetTransform();
    pen.clearRect(0, 0, canvas.width, canvas.height);
    pen.drawImage(this.picture, 0, 0);
    this.pointing = Boolean(spot);
    canvas.classList.toggle("over", this.pointing);
    if (!spot) return this.point(null);
    const [w, h] = this.layout.cell;
    this.cursor = spot.name;
    pen.scale(ratio, ratio);
    pen.beginPath();
    pen.roundRect(spot.x - 2, spot.y - 2, w + 4, h + 4, Math.min(h / 6, 7) + 2);
    [pen.strokeStyle, pen.lineWidth] = [INKS[this.theme].text, 2];
    pen.stroke();
    const frame = canvas.parentElement;
    if (byKeyboard) {
      const lowest = spot.y + h + MARGIN - frame.clientHeight;
      frame.scrollTop = Math.min(Math.max(frame.scrollTop, lowest), spot.y - TITLE_HEIGHT);
    }
    const box = canvas.getBoundingClientRect();
    this.point(spot, new DOMRect(box.x + spot.x, box.y + spot.y, w, h), byKeyboard);
  }
}
