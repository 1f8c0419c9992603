"use strict";
const { ops, targets } = JSON.parse(document.getElementById("data").textContent);
const lowered = targets.filter((each) => !each.error);
const ROW = 24, GUTTER = 86, MOST_ROWS = 70, GROUP = 40;

// Children that are strings become text nodes, so no name is ever read as markup.
function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "path", "line", "text", "circle", "polyline", "title"].includes(tag);
  const element = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

const table = (header, rows) =>
  make("table", {}, make("tr", {}, header.map((text) => make("th", {}, text))),
    rows.map((row) => make("tr", {}, row.map((cell) => make("td", {}, cell)))));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const note = (text) => make("div", { class: "note" }, text);

function section(id, title, about, ...content) {
  document.body.append(make("section", { id }, make("h2", {}, title), make("p", {}, about), content));
}

function sideBySide(draw) {
  const column = (each) => make("div", {}, make("h3", {}, each.target), draw(each));
  return make("div", { class: "columns" }, lowered.map(column));
}

function summary() {
  const costs = [...new Set(lowered.flatMap((each) => Object.keys(each.report.cost)))];
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const figures = [
    ["partitions", (t) => t.report.partitions.length],
    ["ops on the fallback", (t) => (t.report.methods[0].fallback ? t.on_fallback.length : "no fallback")],
    ["host ops", (t) => t.host_ops.length],
    ["work on the host", (t) => percent(sum(t.host_ops.map((op) => op.share)))],
    ["file bytes", (t) => t.report.bytes],
    ["arena bytes", (t) => sum(t.report.arena_bytes)],
    ...costs.map((name) => [name.replaceAll("_", " "), (t) => t.report.cost[name] ?? ""]),
    ["executor", (t) => t.report.executor],
  ];
  const rows = figures.map(([name, of]) => [name, ...lowered.map((t) => of(t).toLocaleString("en"))]);
  const failed = targets.filter((each) => each.error);
  return [
    table(["", ...lowered.map((each) => each.target)], rows),
    ...failed.map((t) => make("p", { class: "problem" }, `${t.target} does not lower: ${t.error}`)),
  ];
}

function hostOps(target) {
  if (!target.host_ops.length) return "None.";
  const kinds = new Map();
  for (const op of target.host_ops) {
    const key = JSON.stringify([op.op, op.source, op.reason]);
    const kind = kinds.get(key) ?? { ...op, share: 0, count: 0 };
    kinds.set(key, { ...kind, share: kind.share + op.share, count: kind.count + 1 });
  }
  const rows = [...kinds.values()].sort((a, b) => b.share - a.share).map((op) => [
    percent(op.share),
    [`${op.count} × ${op.op}`, note(`${op.module} ${op.source}`)],
    [op.reason, note(`To delegate it: ${op.advice}`)],
  ]);
  return table(["work", "op", "why"], rows);
}

// A group is a run of ops in one module. A long list of siblings is cut into groups too.
function grouped(indices, depth) {
  let items = [];
  for (const index of indices) {
    const label = ops[index].modules[depth], last = items.at(-1);
    if (label !== undefined && last?.label === label) last.indices.push(index);
    else items.push({ label, indices: [index] });
  }
  for (const item of items) if (item.indices.length > 1) item.children = grouped(item.indices, depth + 1);
  while (items.length > MOST_ROWS) {
    const runs = [];
    for (let at = 0; at < items.length; at += GROUP) {
      const children = items.slice(at, at + GROUP), all = children.flatMap((item) => item.indices);
      runs.push({ label: `ops ${all[0] + 1} to ${all.at(-1) + 1}`, indices: all, children });
    }
    items = runs;
  }
  return items;
}

function visible(items, depth = 0) {
  return items.flatMap((item) => [{ item, depth }, ...(item.open ? visible(item.children, depth + 1) : [])]);
}

function colour(place) {
  if (place === undefined) return "#e9ebef";
  return place === "host" ? "#f2766b" : `hsl(${100 + ((place * 110) % 190)} 55% 72%)`;
}

function places(target, indices) {
  const runs = new Map();
  for (const index of indices) {
    const name = ops[index].name, place = Object.hasOwn(target.places, name) ? target.places[name] : undefined;
    runs.set(place, (runs.get(place) ?? 0) + 1);
  }
  if (runs.size > 1) runs.delete(undefined);
  const name = (place) => (place === undefined ? "folded" : place === "host" ? place : `partition ${place}`);
  return make("div", { class: "places" }, [...runs].map(([place, count]) =>
    make("span", { style: `flex-grow:${count};background:${colour(place)}`, title: `${name(place)}: ${count}` },
      runs.size === 1 ? name(place) : "")));
}

function edges(rows) {
  const rowOf = [], paths = new Set();
  rows.forEach(({ item }, at) => item.indices.forEach((index) => (rowOf[index] = at)));
  ops.forEach((op, index) => op.reads.forEach((source) => {
    const [from, to] = [source, index].map((each) => (rowOf[each] + 0.5) * ROW);
    const x = GUTTER - Math.min(GUTTER, 12 * Math.sqrt((to - from) / ROW));
    if (from !== to) paths.add(`M${GUTTER} ${from}C${x} ${from} ${x} ${to} ${GUTTER} ${to}`);
  }));
  return make("svg", { width: GUTTER + 2, height: rows.length * ROW }, [...paths].map((d) => make("path", { d })));
}

function graph() {
  const tree = grouped(ops.map((_, index) => index), 0), box = make("div", { class: "graph" });
  for (;;) {
    const rows = visible(tree), closed = rows.map((row) => row.item).filter((i) => i.children && !i.open);
    if (!closed.length || rows.length + closed.flatMap((item) => item.children).length > MOST_ROWS) break;
    closed.forEach((item) => (item.open = true));
  }
  function label(item) {
    const op = ops[item.indices[0]];
    if (!item.children) return [op.op, make("span", { class: "note" }, `  ${op.modules.at(-1) ?? ""}  ${op.source}`)];
    const text = `${item.open ? "▾" : "▸"} ${item.label} (${item.indices.length} ops)`;
    const button = make("button", { "aria-expanded": Boolean(item.open) }, text);
    button.onclick = () => { item.open = !item.open; draw(); };
    return button;
  }
  function draw() {
    const rows = visible(tree);
    const heads = lowered.map((each) => make("b", { class: "places" }, each.target));
    box.replaceChildren(make("div", { class: "row" }, heads), edges(rows), ...rows.map(({ item, depth }) =>
      make("div", { class: "row" }, lowered.map((each) => places(each, item.indices)),
        make("div", { class: "label", style: `padding-left:${16 * depth}px` }, label(item)))));
  }
  draw();
  return box;
}

function errorPlot(target) {
  const series = Object.entries(target.errors_db).map(([kind, byName]) => [kind,
    ops.flatMap((op, at) => (Object.hasOwn(byName, op.name) ? [{ op, at, db: byName[op.name] }] : []))]);
  const values = series.flatMap(([, points]) => points.map((point) => point.db));
  if (!values.length) return "Not measured.";
  const low = Math.min(0, 20 * Math.floor(Math.min(...values) / 20));
  const high = Math.max(20, 20 * Math.ceil(Math.max(...values) / 20));
  const x = (at) => 52 + (420 * at) / Math.max(ops.length - 1, 1), y = (db) => 190 - (180 * (db - low)) / (high - low);
  const plot = make("svg", { class: "plot", viewBox: "0 0 480 212", role: "img" },
    make("text", { x: 52, y: 208 }, "first op"), make("text", { x: 472, y: 208, "text-anchor": "end" }, "last op"));
  for (let db = low; db <= high; db += 20) {
    plot.append(make("line", { x1: 48, x2: 476, y1: y(db), y2: y(db) }), make("text", { x: 0, y: y(db) + 4 }, `${db} dB`));
  }
  for (const [kind, points] of series) {
    if (kind === "total") plot.append(make("polyline", { points: points.map((p) => `${x(p.at)},${y(p.db)}`).join(" ") }));
    for (const { op, at, db } of points) {
      const title = make("title", {}, `${db.toFixed(1)} dB: ${op.op} ${op.modules.at(-1) ?? ""} ${op.source}`);
      plot.append(make("circle", { class: kind, cx: x(at), cy: y(db), r: 2.5 }, title));
    }
  }
  return plot;
}

function times(target) {
  const { seconds, pass_seconds: passes } = target.report;
  const later = ["quantize", "partition", "compile", "emit", "trial"].filter((name) => name in seconds);
  const steps = [...Object.entries(passes), ...later.map((name) => [name, seconds[name]])];
  const longest = Math.max(...steps.map(([, time]) => time));
  return table(["pass or stage", "ms", ""], steps.map(([name, time]) => [
    name, (1000 * time).toFixed(1), make("div", { class: "meter", style: `width:${(140 * time) / longest}px` })]));
}

section("summary", "Targets", "Costs are the vendor's estimates.", ...summary());
section("host", "Host ops", "Work is counted in multiply-adds and elements, and is not a time.", sideBySide(hostOps));
section("graph", "Graph", "Ops run from top to bottom, and arcs join each to those it reads. Click a module to open it.", graph());
section("errors", "Error by layer", "Higher is better. Blue: the lowered program against float, up to that op. Orange: what quantizing that op loses by itself.", sideBySide(errorPlot));
section("times", "Time by pass", "", sideBySide(times));
