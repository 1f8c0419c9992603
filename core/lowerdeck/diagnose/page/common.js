"use strict";
// The data, and the pieces that every section is made of.
const data = JSON.parse(document.getElementById("data").textContent);
const lowered = data.targets.filter((each) => !each.error);

// The model's inputs, ops and outputs in one list. `from` holds the nodes that each one reads.
const nodes = [["input", data.inputs], ["op", data.ops], ["output", data.outputs]].flatMap(([kind, list]) =>
  list.map((each, number) => ({ modules: [], reads: [], inputs: [], ...each, kind, number, to: [] })));
nodes.forEach((node, at) => {
  node.at = at;
  node.from = [...node.inputs, ...node.reads.map((index) => index + data.inputs.length)].map((index) => nodes[index]);
  node.from.forEach((source) => source.to.push(node));
});
const nodeNamed = new Map(nodes.map((node) => [node.name, node]));

// Children that are strings become text nodes, so no name is ever read as markup.
function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "path", "line", "text", "circle", "polyline", "title"].includes(tag);
  const element = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const table = (header, rows, attributes = {}) =>
  make("table", attributes, make("tr", {}, header.map((text) => make("th", {}, text))),
    rows.map((row) => make("tr", {}, row.map((cell) => make("td", {}, cell)))));
const note = (...text) => make("div", { class: "note" }, text);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const whole = (number) => Math.round(number).toLocaleString("en");
const decibels = (db) => (db >= 160 ? "exact" : `${db.toFixed(1)} dB`);
const duration = (ns) => (ns < 1e6 ? `${(ns / 1e3).toFixed(1)} µs` : `${(ns / 1e6).toFixed(2)} ms`);
const shortOp = (op) => op.split(".").at(-2) ?? op;
const titleOf = (node) => (node.kind === "op" ? shortOp(node.op) : node.kind === "input" ? `input ${node.name}` : node.name);
// A module that calls several layers itself, as attention does, tells them apart by their weights.
function moduleOf(node) {
  const module = node.modules.at(-1) ?? "", [weight = ""] = Object.keys(node.weights ?? {});
  const layer = weight.replace(/[._]?weight$/, "");
  return layer !== weight && layer.startsWith(module) ? layer : module;
}
// The file and the line are what is looked for, so the folders show only on hover and in the details.
const line = (source) => make("span", { class: "line", title: source }, source.split(/[\\/]/).at(-1));
const withoutFolders = (text) => text.replace(/\(\/[^()]*\/([^/()]+:\d+)\)/g, "($1)");

function link(node) {
  const name = [moduleOf(node), titleOf(node)].filter(Boolean).join(" · ");
  return make("button", { class: "link", onclick: () => goTo(addressOf(node)) }, name);
}

// Each section and each layer has an address, so Back works and a layer can be linked to.
const addressOf = (node) => `layer=${encodeURIComponent(node.name)}`;

function goTo(address) {
  if (location.hash !== `#${address}`) history.pushState(null, "", `#${address}`);
  follow();
}

function follow() {
  const address = location.hash.slice(1), node = nodes.find((each) => addressOf(each) === address);
  if (node) return showInGraph(node);
  const place = [...document.querySelectorAll("section")].find((each) => each.id === address);
  (place?.querySelector("input") ?? place?.querySelector("h2") ?? document.querySelector("nav button")).focus({ preventScroll: true });
  (place ?? document.body).scrollIntoView();
}

function section(id, title, about, ...content) {
  document.querySelector("nav").append(make("button", { onclick: () => goTo(id) }, title));
  document.body.append(make("section", { id }, make("h2", { tabindex: -1 }, title), about && make("p", {}, about), content));
}

function sideBySide(draw) {
  const column = (each) => make("div", {}, make("h3", {}, each.target), draw(each));
  return make("div", { class: "columns" }, lowered.map(column));
}

// A table of the first rows, with a button for the rest.
function shortTable(header, rows, first, attributes) {
  const shown = table(header, rows, attributes), rest = [...shown.rows].slice(first + 1);
  const more = make("button", { class: "link more" });
  function fold(hidden) {
    rest.forEach((row) => (row.hidden = hidden));
    more.textContent = hidden ? `Show all ${rows.length}` : `Show the first ${first}`;
    more.onclick = () => fold(!hidden);
  }
  fold(true);
  return [shown, rest.length > 0 && more];
}
