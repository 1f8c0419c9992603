// Which layers cost most, and where lowering spent its time.
const MEASURES = {
  cycles: { name: "cycles", about: "Vela's estimate for the NPU. Ops on the host are not in it." },
  sram_bytes: { name: "SRAM bytes", peak: true, about: "Vela's estimate of all that is in SRAM while the layer runs." },
  nanoseconds: { name: "time", shown: duration, about: "Measured on this machine, with each op in a delegate call of its own." },
  instructions: { name: "instructions", about: "Of the host's processor, counted in the emulated firmware." },
  work: { name: "work", about: "Multiply-adds, or else elements. It is not a time." },
  weight_bytes: { name: "weight bytes", about: "In the target's formats, before a vendor packs them." },
};
const measureOf = (key) => ({ name: key.replaceAll("_", " "), shown: whole, about: "The vendor's estimate.", ...own(MEASURES, key) });
const combined = (key, values) => (measureOf(key).peak ? Math.max(0, ...values) : sum(values));

function ranking(target, key) {
  const { name, shown, about, peak } = measureOf(key);
  const costs = Object.entries(target.costs[key]).sort((a, b) => b[1] - a[1]);
  const total = combined(key, costs.map(([, cost]) => cost)) || 1;
  const rows = costs.map(([op, cost]) => [
    nodeNamed.has(op) ? link(nodeNamed.get(op)) : op || "conversions and delegate calls",
    shown(cost),
    [percent(cost / total), make("div", { class: "meter", style: `width:${(100 * cost) / costs[0][1]}%` })],
  ]);
  return [note(about), shortTable(["layer", name, peak ? "of peak" : "share"], rows, 10, { class: "ranking" })];
}

function costliest(target) {
  const keys = Object.keys(target.costs ?? {}), list = make("div");
  if (!keys.length) return "Not measured.";
  const buttons = keys.map((key) => make("button", { onclick: () => choose(key) }, measureOf(key).name));
  function choose(key) {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", keys[at] === key));
    list.replaceChildren(make("div", {}, ranking(target, key)));
  }
  choose(keys[0]);
  return [
    make("div", { class: "choice", role: "group", "aria-label": "Rank by" }, buttons), list,
    target.unmeasured.map((why) => make("p", { class: "warning" }, `One measure is missing: ${why}`)),
    keys[0] === "work" && note("Nothing here times this target. With a firmware --runner, its instructions are counted."),
  ];
}

// The stages add up to the whole time. The passes are within them.
function times(target) {
  function ranked(heading, seconds, first) {
    const steps = Object.entries(seconds).sort((a, b) => b[1] - a[1]);
    const rows = steps.map(([name, time]) => [
      name, (1000 * time).toFixed(1), make("div", { class: "meter", style: `width:${(100 * time) / steps[0][1]}%` })]);
    return make("div", {}, shortTable([heading, "ms", ""], rows, first, { class: "ranking" }));
  }
  const { seconds, pass_seconds: passes } = target.report;
  const within = Object.fromEntries(Object.entries(passes).filter(([name]) => !Object.hasOwn(seconds, name)));
  return [ranked(`stages, of ${sum(Object.values(seconds)).toFixed(2)} s`, seconds, 5), ranked("passes within those", within, 3)];
}
