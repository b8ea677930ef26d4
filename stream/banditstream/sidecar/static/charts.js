// The two charts, on uPlot.

import { element, interval, labels, swatch, theme, times } from "./text.js";

const HEIGHT = 240;
const ARM_COLOURS = [
  "#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#76b7b2", "#edc948", "#b07aa1", "#ff9da7",
  "#9c755f", "#a0cbe8", "#8cd17d", "#d37295", "#499894", "#ffbe7d", "#b6992d", "#d4a6c8",
  "#2b4a73", "#a8541a", "#2f6b3a", "#96303a", "#7a5cc4", "#38b5d9", "#c3d14f", "#d7b5a6",
];

// An arm keeps its colour for as long as it is charted; a newcomer takes the least used one.
let armColours = new Map();

function colourArms(ids) {
  armColours = new Map([...armColours].filter(([id]) => ids.includes(id)));
  for (const id of ids.filter((id) => !armColours.has(id))) {
    const uses = ARM_COLOURS.map((colour) => [...armColours.values()].filter((c) => c === colour).length);
    armColours.set(id, ARM_COLOURS[uses.indexOf(Math.min(...uses))]);
  }
}

export const armColour = (id) => armColours.get(id) ?? theme("other");

function clock(plot, ticks, axis, space, step) {
  const time = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const format =
    step >= 86400 ? { month: "short", day: "numeric" }
    : plot.scales.x.max - plot.scales.x.min > 86400 ? { weekday: "short", ...time }
    : step >= 60 ? time
    : { second: "2-digit", ...time, ...(step < 1 && { fractionalSecondDigits: 1 }) };
  return ticks.map((seconds) => new Date(seconds * 1000).toLocaleString([], format));
}

function axes(label) {
  const common = {
    stroke: theme("soft"),
    font: "12px system-ui, sans-serif",
    grid: { stroke: theme("line"), width: 1 },
    ticks: { show: false },
  };
  return [
    { ...common, size: 30, space: 80, values: clock, grid: { show: false } },
    { ...common, size: 46, values: (plot, ticks) => ticks.map(label) },
  ];
}

class Chart {
  constructor(host) {
    this.host = host;
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(host);
  }

  size() {
    return { width: this.host.clientWidth, height: HEIGHT };
  }

  clear(...children) {
    this.plot?.destroy();
    this.plot = this.shape = undefined;
    this.host.replaceChildren(...children);
  }

  // `keys` are the legend's [name, colour] pairs. `describe` gives [colour, text] pairs for a point.
  draw(options, data, keys, describe) {
    this.describe = describe;
    const shape = JSON.stringify([keys, theme("ink")]);
    if (shape === this.shape) return this.plot.setData(data);
    this.clear();
    this.shape = shape;
    const tip = element("div", "tip");
    tip.hidden = true;
    const common = {
      ...this.size(),
      padding: [10, 30, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
    };
    const hooks = { ...options.hooks, setCursor: [(plot) => this.point(plot, tip)] };
    this.plot = new uPlot({ ...common, ...options, hooks }, data, this.host);
    const legend = keys.map(([name, colour]) => element("span", "", swatch(colour), name));
    this.host.append(tip, element("div", "legend", ...legend));
  }

  point(plot, tip) {
    const { idx, left } = plot.cursor;
    tip.hidden = idx == null;
    if (tip.hidden) return;
    tip.replaceChildren(
      element("div", "note", new Date(plot.data[0][idx] * 1000).toLocaleString()),
      ...this.describe(idx).map(([colour, text]) => element("div", "", swatch(colour), text)),
    );
    const onRight = left < plot.over.clientWidth / 2;
    Object.assign(tip.style, { left: onRight ? "auto" : "52px", right: onRight ? "28px" : "auto" });
  }
}

function drawBaseline(plot, base) {
  const { ctx, bbox } = plot;
  const y = plot.valToPos(1, "y", true);
  ctx.save();
  Object.assign(ctx, { strokeStyle: theme(base), lineWidth: 1.5 * devicePixelRatio });
  ctx.setLineDash([5 * devicePixelRatio, 4 * devicePixelRatio]);
  ctx.beginPath();
  ctx.moveTo(bbox.left, y);
  ctx.lineTo(bbox.left + bbox.width, y);
  ctx.stroke();
  ctx.restore();
}

// The first bands are very wide. Fit the later ones, the estimates and the baseline.
function liftRange(plot) {
  const values = plot.data.slice(1).flatMap((points, index) => {
    const known = points.filter((value) => value != null);
    return index % 3 ? known.slice(Math.floor(known.length / 5)) : known;
  });
  const [low, high] = [Math.min(1, ...values), Math.max(1, ...values)];
  const margin = Math.max(0.02, (high - low) * 0.1);
  return [Math.max(0, low - margin), high + margin];
}

export class LiftChart extends Chart {
  show(ts, buckets, base, whyEmpty) {
    const known = Object.entries(buckets).filter(([, b]) => b.low.filter((low) => low != null).length > 1);
    if (!known.length) return this.clear(element("div", "placeholder", whyEmpty));
    const edge = { stroke: "transparent", points: { show: false } };
    const options = {
      axes: axes((value) => `${+value.toFixed(2)}×`),
      scales: { y: { range: liftRange } },
      series: [{}, ...known.flatMap(([name]) => [{ ...edge, stroke: theme(name), width: 2 }, { ...edge }, { ...edge }])],
      bands: known.map(([name], index) => ({ series: [3 * index + 2, 3 * index + 3], fill: `${theme(name)}2e` })),
      hooks: { draw: [(plot) => drawBaseline(plot, base)] },
    };
    const data = [ts.map((ms) => ms / 1000), ...known.flatMap(([, b]) => [b.relative_ctr, b.high, b.low])];
    const keys = [...known.map(([name]) => name), base].map((name) => [name, theme(name)]);
    this.draw(options, data, keys, (at) =>
      known.map(([name, { relative_ctr, low, high }]) => [
        theme(name),
        low[at] == null ? "too little data" : `${times(relative_ctr[at])} (${interval({ low: low[at], high: high[at] })})`,
      ]),
    );
  }
}

export class ShareChart extends Chart {
  show({ ts, shown, arms }) {
    colourArms(arms.map((arm) => arm.id));
    if (ts.length < 2 || !arms.length) {
      return this.clear(element("div", "placeholder", "This chart starts once the model has shown arms in two periods."));
    }
    const names = labels(arms.map((arm) => arm.id));
    const layers = arms.map(({ id, share }, at) => ({ id: names[at], share, colour: armColour(id) }));
    const rest = shown.map((count, at) => (count ? 1 - layers.reduce((sum, arm) => sum + arm.share[at], 0) : 0));
    if (rest.some((share) => share > 0.005)) layers.push({ id: "other arms", share: rest, colour: theme("other") });
    // Each layer fills down to zero, so the highest is drawn first.
    let top = ts.map(() => 0);
    const tops = layers.map(({ share }) => (top = top.map((sum, at) => sum + share[at]))).reverse();
    const options = {
      axes: axes((value) => `${Math.round(value * 100)}%`),
      scales: { y: { range: [0, 1] } },
      series: [{}, ...layers.map(({ colour }) => ({ fill: colour, stroke: colour, width: 0.5, points: { show: false } })).reverse()],
    };
    const keys = layers.map(({ id, colour }) => [id, colour]);
    this.draw(options, [ts.map((ms) => ms / 1000), ...tops], keys, (at) =>
      layers
        .filter(({ share }) => share[at] >= 0.005)
        .sort((a, b) => b.share[at] - a.share[at])
        .slice(0, 8)
        .map(({ id, share, colour }) => [colour, `${Math.round(share[at] * 100)}% ${id}`]),
    );
  }
}
