// Where accuracy is lost: a line along the model, and the layers that lose most.
const MARKED = 5, NOISE_DB = 80, PLOT = { left: 48, right: 350, top: 12, bottom: 160 };

function errorLine(target) {
  const checks = new Map(outputChecks(target).map((check) => [check.name, check.snr_db]));
  const measured = (node) => (node.kind === "output" ? checks.get(node.name) : own(target.errors_db.total, node.name));
  return nodes.map((node) => ({ node, db: measured(node) })).filter((point) => typeof point.db === "number");
}

// A float target rounds nothing by itself, so there the layers are those at which the line drops most.
function worstLayers(target) {
  const rounded = Object.entries(target.errors_db.own ?? {}).filter(([name]) => nodeNamed.has(name));
  if (rounded.length) {
    const layers = rounded.map(([name, db]) => ({ node: nodeNamed.get(name), db, shown: decibels(db) }));
    return { heading: "alone", layers: layers.sort((a, b) => a.db - b.db) };
  }
  const points = errorLine(target).filter((point) => point.node.kind === "op");
  const drops = points.map((point, at) => ({ ...point, drop: at ? points[at - 1].db - point.db : Infinity }));
  const layers = drops.filter((each) => each.drop > 0 && each.db < NOISE_DB).sort((a, b) => b.drop - a.drop);
  return { heading: "drop", layers: layers.map((each) => ({ ...each, shown: each.drop < Infinity ? `${each.drop.toFixed(1)} dB` : `to ${decibels(each.db)}` })) };
}

// All plots share one axis. Beside a quantized target, it stops short of float's own noise.
function errorAxis() {
  const marked = lowered.flatMap((target) => worstLayers(target).layers.slice(0, MARKED));
  const values = [...lowered.flatMap(errorLine), ...marked].map((point) => point.db);
  const worst = Math.min(160, ...values), best = Math.max(20, ...values), most = worst < 60 ? NOISE_DB : 160;
  const high = Math.min(most, 20 * Math.ceil(best / 20));
  return { low: Math.max(-60, Math.min(0, 20 * Math.floor(worst / 20))), high, isCut: best > high };
}

function errorPlot(target, { low, high, isCut }) {
  const { left, right, top, bottom } = PLOT, points = errorLine(target);
  const x = (node) => left + ((right - left) * node.at) / Math.max(nodes.length - 1, 1);
  const y = (db) => bottom - ((bottom - top) * (Math.max(low, Math.min(db, high)) - low)) / (high - low);
  const plot = make("svg", { class: "plot", viewBox: "0 0 360 180", role: "img", "aria-label": `Accuracy along the model on ${target.target}` },
    make("text", { x: left, y: 176 }, "input"), make("text", { x: right, y: 176, "text-anchor": "end" }, "output"));
  for (let db = low; db <= high; db += 20) {
    plot.append(make("line", { x1: left, x2: right, y1: y(db), y2: y(db) }),
      make("text", { class: "tick", x: 0, y: y(db) + 4 }, `${isCut && db === high ? "≥" : ""}${db} dB`));
  }
  plot.append(make("polyline", { points: points.map((point) => `${x(point.node)},${y(point.db)}`).join(" ") }));
  const dot = ({ node, db }, kind, r, cy = y(db)) =>
    make("circle", { class: kind, cx: x(node), cy, r }, make("title", {}, `${decibels(db)}: ${moduleOf(node)} ${titleOf(node)}`));
  plot.append(...points.filter((point) => point.node.kind === "output").map((point) => dot(point, "total", 3.5)));
  const marks = [];
  for (const layer of worstLayers(target).layers.slice(0, MARKED)) {
    // Each number hangs on a stem, which is as long as it takes to clear the others.
    const cx = x(layer.node), from = y(layer.db), step = from > (top + bottom) / 2 + 30 ? -14 : 14;
    let cy = from + step;
    while (marks.some((mark) => Math.hypot(mark.cx - cx, mark.cy - cy) < 13)) cy += step;
    marks.push({ cx, cy });
    plot.prepend(make("line", { class: "stem", x1: cx, x2: cx, y1: from, y2: cy }));
    plot.append(dot(layer, "own", 6.5, cy), make("text", { class: "rank", x: cx, y: cy + 3.5 }, `${marks.length}`));
  }
  return plot;
}

function errors(target, axis) {
  const { heading, layers } = worstLayers(target);
  const rows = layers.map(({ node, shown }, at) => [[`${at + 1}. `, link(node), " ", line(node.source ?? "")], shown]);
  const outputs = errorLine(target).filter((point) => point.node.kind === "output");
  return [
    errorLine(target).length + layers.length > 0 && errorPlot(target, axis),
    note(target.errors_note ?? "Not measured.", outputs.slice(0, 3).map(({ node, db }) => ` At ${node.name}: ${decibels(db)}.`)),
    rows.length > 0 ? shortTable(["layers that lose most", heading], rows, MARKED, { class: "ranking" })
      : Object.keys(target.errors_db.total ?? {}).length > 0 && make("p", {}, `No layer takes it under ${NOISE_DB} dB.`),
  ];
}
