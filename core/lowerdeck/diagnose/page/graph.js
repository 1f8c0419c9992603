// The model as rows that open by module, with search. Selecting a row shows what flows through it.
const MOST_ROWS = 70, GROUP = 40, MOST_FOUND = 8;

// A group is a run of ops in one module. A long list of siblings is cut into groups too.
function grouped(members, depth) {
  let items = [];
  for (const node of members) {
    const label = node.modules[depth], last = items.at(-1);
    if (label !== undefined && last?.label === label) last.members.push(node);
    else items.push({ label, members: [node] });
  }
  for (const item of items) if (item.members.length > 1) item.children = grouped(item.members, depth + 1);
  while (items.length > MOST_ROWS) {
    const runs = [];
    for (let at = 0; at < items.length; at += GROUP) {
      const children = items.slice(at, at + GROUP), all = children.flatMap((item) => item.members);
      runs.push({ label: `ops ${all[0].number + 1} to ${all.at(-1).number + 1}`, members: all, children });
    }
    items = runs;
  }
  return items;
}

const walk = (items, enters, depth = 0) =>
  items.flatMap((item) => [{ item, depth }, ...(item.children && enters(item) ? walk(item.children, enters, depth + 1) : [])]);
const tree = ["input", "op", "output"].flatMap((kind) => grouped(nodes.filter((node) => node.kind === kind), 0));
const visibleRows = () => walk(tree, (item) => item.open);
const allItems = walk(tree, () => true).map((row) => row.item);
const nameOf = (item) => (item.children ? item.label : [moduleOf(item.members[0]), titleOf(item.members[0])].filter(Boolean).join(" · "));
const rowsBox = make("div", { class: "rows" }), details = make("aside", { "aria-live": "polite" });
let selected;

function colour(place) {
  if (place === undefined) return "#e9ebef";
  return place === "host" ? "#f2766b" : `hsl(${100 + ((place * 110) % 190)} 55% 72%)`;
}

function places(target, members) {
  const runs = new Map();
  for (const node of members.filter((each) => each.kind === "op")) {
    const place = own(target.places, node.name);
    runs.set(place, (runs.get(place) ?? 0) + 1);
  }
  if (runs.size > 1) runs.delete(undefined);
  return make("div", { class: "places" }, [...runs].map(([place, count]) =>
    make("span", { style: `flex-grow:${count};background:${colour(place)}`, title: `${target.target}, ${placeName(place)}: ${count}` },
      runs.size === 1 && placeName(place))));
}

// It is drawn with rows one unit high, and stretched to whatever height the style gives them.
function edges(rows) {
  const rowOf = [], kinds = new Map(), inside = new Set(selected?.members);
  rows.forEach(({ item }, at) => item.members.forEach((node) => (rowOf[node.at] = at)));
  for (const node of nodes) for (const source of node.from) {
    const [from, to] = [source, node].map((each) => rowOf[each.at] + 0.5), x = 100 - Math.min(130, 26 * Math.sqrt(to - from));
    const d = `M100 ${from}C${x} ${from} ${x} ${to} 100 ${to}`;
    const kind = inside.has(node) === inside.has(source) ? "" : inside.has(node) ? "in" : "out";
    if (from !== to) kinds.set(d, kind || kinds.get(d) || "");
  }
  const paths = [...kinds].sort((a, b) => a[1].length - b[1].length).map(([d, kind]) => make("path", { d, class: kind }));
  return make("svg", { viewBox: `0 0 100 ${rows.length}`, preserveAspectRatio: "none", "aria-hidden": true }, paths);
}

function rowButton(item, depth) {
  const last = item.members.at(-1), attributes = { class: "label", style: `--depth:${depth}`, "aria-current": item === selected };
  const name = item.children ? `${item.open ? "▾" : "▸"} ${item.label} (${item.members.length} ops)` : nameOf(item);
  if (item.children) attributes["aria-expanded"] = Boolean(item.open);
  attributes.onclick = () => {
    item.open = Boolean(item.children) && !item.open;
    select(item);
    if (!item.children) history.replaceState(null, "", `#${addressOf(item.members[0])}`);
  };
  item.button = make("button", attributes, make("span", { class: "name", title: name }, make("bdi", {}, name)),
    make("span", { class: "note type" }, last.gives.join(", ")));
  return item.button;
}

function drawRows() {
  const rows = visibleRows();
  rowsBox.replaceChildren(edges(rows), ...rows.map(({ item, depth }) =>
    make("div", { class: "row" }, lowered.map((each) => places(each, item.members)), rowButton(item, depth))));
}

// The rows are made again, so the focus is put back on the one that was chosen.
function select(item) {
  const focused = item ?? selected;
  selected = item;
  drawRows();
  const close = make("button", { class: "link close", onclick: () => select() }, "Close");
  details.classList.toggle("empty", !item);
  details.replaceChildren(make("div", {}, item ? [close, flow(nameOf(item), item.members)] : note("Select a row to see what flows through it.")));
  details.scrollTop = 0;
  focused?.button.focus({ preventScroll: true });
  focused?.button.scrollIntoView({ block: "nearest" });
}

function reveal(item) {
  const holds = (outer) => outer !== item && walk(outer.children ?? [], () => true).some((row) => row.item === item);
  allItems.filter(holds).forEach((outer) => (outer.open = true));
  select(item);
  item.button.scrollIntoView({ block: "start" });
}

const showInGraph = (node) => reveal(allItems.find((item) => !item.children && item.members[0] === node));

function search() {
  const found = make("div", { class: "found", "aria-live": "polite" });
  const textOf = ({ children, label, members: [node] }) =>
    (children ? label : [nameOf({ members: [node] }), node.op, node.source?.split("/").at(-1), ...node.gives, ...Object.keys(node.weights ?? {})].join(" ")).toLowerCase();
  function update() {
    const query = input.value.trim().toLowerCase(), words = query.split(/\s+/);
    const isExact = (item) => item.label?.toLowerCase() === query;
    const matches = allItems.filter((item) => words.every((word) => textOf(item).includes(word))).sort((a, b) => isExact(b) - isExact(a));
    const rows = matches.map((item) => [make("button", { class: "link", onclick: () => (item.children ? reveal(item) : goTo(addressOf(item.members[0]))) }, nameOf(item))]);
    found.replaceChildren(make("div", {}, query && shortTable([`${matches.length} found`], rows, MOST_FOUND)));
  }
  function onkeydown(event) {
    if (event.key !== "Enter") return;
    event.preventDefault();  // The key would go on to press the row that gets the focus.
    found.querySelector("td button")?.click();
  }
  const input = make("input", { type: "search", placeholder: "Find a module, op, line or shape", "aria-label": "Search the graph", oninput: update, onkeydown });
  return [input, found];
}

function graph() {
  for (;;) {
    const rows = visibleRows(), closed = rows.map((row) => row.item).filter((item) => item.children && !item.open);
    if (!closed.length || rows.length + closed.flatMap((item) => item.children).length > MOST_ROWS) break;
    closed.forEach((item) => (item.open = true));
  }
  select();
  function onkeydown(event) {
    if (event.key === "Escape") select();
  }
  const heads = make("div", { class: "heads" }, lowered.map((each) => make("b", { class: "places" }, each.target)));
  const key = note("Bars, from the left: ", lowered.map((each) => each.target).join(", "), ". Red is the host, grey is folded, and each other colour is a partition.");
  return [search(), key, make("div", { class: "graph", style: `--targets:${lowered.length}`, onkeydown }, make("div", {}, heads, rowsBox), details)];
}
