// What flows into and out of the selected op or module, in the model and on each target.
const placeName = (place) => (place === undefined ? "folded" : place === "host" ? place : `partition ${place}`);
const MOST_EDGES = 12;

// An op that was folded into the one before it, as a batch norm is, hands on that one's tensor.
// One that reshapes it, or takes a part of it, has no tensor of its own.
function storedBy(target, node) {
  if (node.kind === "op") {
    const format = own(target.formats, node.name), [source] = node.from;
    const isHandedOn = node.from.length === 1 && source.to.length === 1 && `${source.gives}` === `${node.gives}`;
    return format ? format.gives : isHandedOn ? storedBy(target, source) : "folded";
  }
  const ports = target.report.methods[0][`${node.kind}s`], index = ports.findIndex((port) => port.name === node.name);
  if (index < 0) return "fixed by export";
  const { dtype, shape, dynamic, channels_last: turned } = ports[index];
  const grid = target.report.integer_io.find((each) => each.side === node.kind && each.index === node.number);
  return [`${dtype} ${shape ? `${dynamic ? "up to " : ""}[${shape.join(", ")}]` : ""}`, turned && "channels last",
    grid && `scale ${grid.scale.toPrecision(4)}, zero point ${grid.zero_point}`].filter(Boolean).join(", ");
}

const onTargets = (describe) => lowered.map((target) => note(make("b", {}, target.target), " ", describe(target)));

function edgeList(title, sources, name) {
  const item = (node) => make("li", {}, make("div", { class: "type" }, node.gives.join(", ")), note(name(node)),
    onTargets((target) => storedBy(target, node)));
  const more = sources.length - MOST_EDGES;
  return sources.length > 0 && [make("h4", {}, title), make("ul", {}, sources.slice(0, MOST_EDGES).map(item), more > 0 && note(`and ${more} more`))];
}

function howItRuns(target, members) {
  const found = (table) => members.map((node) => own(table, node.name)).filter((each) => each !== undefined);
  const formats = found(target.formats), distinct = (texts) => [...new Set(texts)].join(", ");
  const costs = Object.entries(target.costs ?? {}).filter(([, byOp]) => found(byOp).length).map(([key, byOp]) =>
    `${measureOf(key).name} ${measureOf(key).shown(combined(key, found(byOp)))}`);
  const refused = [...target.host_ops, ...target.on_fallback].filter((op) => members.some((node) => node.name === op.name));
  const [only] = members.length === 1 ? formats : [];
  return [
    distinct(found(target.places).map(placeName)) || "folded into another op",
    distinct(formats.flatMap((each) => each.schemes)),
    only && `as ${distinct(only.pieces.map(shortOp))}`,
    only?.weights.length && `weights ${only.weights.join(" and ")}`,
    costs.join(", "),
    distinct(refused.map((op) => op.reason)),
  ].filter(Boolean).join("; ");
}

function flow(title, members) {
  const inside = new Set(members), outside = (list) => [...new Set(list)].filter((node) => !inside.has(node));
  const links = (list) => list.slice(0, MOST_EDGES).map((node, at) => [at > 0 && ", ", link(node)]);
  const ops = members.filter((node) => node.kind === "op"), [only] = members.length === 1 ? members : [];
  const leaving = members.filter((node) => outside(node.to).length || node === only);
  const weights = Object.entries(only?.weights ?? {});
  return [
    make("h3", {}, title),
    only?.source && note(only.op, " at ", line(only.source)),
    edgeList("In", outside(members.flatMap((node) => node.from)), (node) => ["from ", link(node)]),
    edgeList("Out", leaving, (node) => node.to.length > 0 && ["to ", links(outside(node.to))]),
    weights.length > 0 && [make("h4", {}, "Weights"), weights.map(([name, types]) => note(`${name}: ${types.join(", ")}`))],
    ops.length > 0 && [make("h4", {}, "On each target"), onTargets((target) => howItRuns(target, ops))],
    only?.source && [make("h4", {}, "Source"), note(only.source)],
  ];
}
