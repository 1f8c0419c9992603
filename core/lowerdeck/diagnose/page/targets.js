// Which target is best, what each was given, and what it leaves to the host.
const outputChecks = (target) => target.report.verification?.[0]?.outputs ?? [];

function least(values) {
  const known = values.filter((value) => typeof value === "number");
  return known.length ? Math.min(...known) : undefined;
}

function verdict(target) {
  const checks = outputChecks(target);
  if (checks.some((each) => each.problem)) return make("b", { class: "problem" }, "WRONG");
  return !checks.length ? "no example" : checks.some((each) => each.unverified) ? "unverified" : "passed";
}

// The truest figure that each target has. Only those on one basis can be ranked.
const firstKnown = (...ways) => ways.find(([value]) => typeof value === "number") ?? [];
const timeOf = (t) => firstKnown(
  [t.nanoseconds, "measured on this machine", duration],
  [own(t.report.cost, "cycles"), "Vela's estimate for the NPU alone", (n) => `${whole(n)} cycles`],
  [t.costs?.instructions && sum(Object.values(t.costs.instructions)), "counted in emulated firmware", (n) => `${whole(n)} instructions`]);
const memoryOf = (t) => firstKnown(
  [own(t.report.cost, "sram_bytes"), "all RAM of the firmware"],
  [t.report.peak_bytes, "measured here, with packed weights"],
  [sum(t.report.arena_bytes), "the arena alone, without the delegate's memory", whole, true]);

// `absent` says why a target can lack the figure. `best` names the target with the lowest, or highest.
function figures() {
  const estimates = [...new Set(lowered.flatMap((each) => Object.keys(each.report.cost)))].filter((name) => !["cycles", "sram_bytes"].includes(name));
  const judged = (name) => (t) => t.report.evaluation?.[name] ?? undefined, isJudged = lowered.some(judged("snr_db"));
  const onTestData = { higher: true, absent: "it was not measured" };
  return [
    { name: "on the data", of: judged("snr_db"), shown: decibels, best: "Most accurate", about: "accuracy on the test data, or else on held-out calibration data", ...onTestData },
    { name: "top class", of: judged("top_class_agreement"), shown: percent, about: "the share of that data with float's", ...onTestData },
    { name: "metric", of: judged("metric"), shown: (value) => value.toPrecision(4), about: "your own, on that data", ...onTestData },
    { name: "accuracy", of: (t) => least(outputChecks(t).map((x) => x.snr_db)), shown: decibels, higher: true,
      best: !isJudged && "Most accurate", about: "of the worst output against float, on the example inputs", absent: "it has no float output, or no example" },
    { name: "same choices", of: (t) => least(outputChecks(t).map((x) => x.agreement)), shown: percent, higher: true,
      about: "the indices and booleans that equal PyTorch's", absent: "it did not run" },
    { name: "verify", of: verdict },
    { name: "time", based: timeOf, best: "Quickest", absent: "nothing here times it" },
    { name: "working memory", based: memoryOf, best: "Least memory", about: "in bytes" },
    ...estimates.map((name) => ({ name: name.replaceAll("_", " "), of: (t) => own(t.report.cost, name),
      about: "the vendor's estimate", absent: "its compiler gives none" })),
    { name: "file bytes", of: (t) => t.report.bytes, best: "Smallest" },
    { name: "partitions", of: (t) => t.report.partitions.length },
    { name: "fallback ops", of: (t) => (t.report.methods[0].fallback ? t.on_fallback.length : undefined), absent: "it has no fallback" },
    { name: "host ops", of: (t) => t.host_ops.length },
    { name: "host's work", of: (t) => sum(t.host_ops.map((op) => op.share)), shown: percent },
    { name: "executor", of: (t) => t.report.executor },
  ];
}

function comparison() {
  const rows = [], winners = [];
  for (const { name, of, based, shown: usual = whole, higher, best, about, absent } of figures()) {
    const found = lowered.map(based ?? ((t) => [of(t)])), values = found.map(([value]) => value);
    if (values.every((value) => value === undefined)) continue;
    const shown = (at) => (found[at][2] ?? usual)(values[at]), numbered = values.flatMap((value, at) => (typeof value === "number" ? [at] : []));
    const isRanked = !based || (found.every(([, basis, , isPartial]) => basis === found[0][1] && !isPartial));
    // A wrong program wins nothing.
    const rivals = values.map((value, at) => (outputChecks(lowered[at]).some((x) => x.problem) ? undefined : value));
    const top = isRanked && new Set(numbered.map(shown)).size > 1 ? (higher ? Math.max : Math.min)(...rivals.filter((x) => x !== undefined)) : NaN;
    const names = lowered.filter((_, at) => rivals[at] === top).map((each) => each.target);
    const unit = ["file bytes", "working memory"].includes(name) ? " bytes" : "";
    if (best && names.length) winners.push(make("li", {}, `${best}: `, make("b", {}, names.join(", ")), ` (${shown(rivals.indexOf(top))}${unit})`));
    const cell = (value, at) => (value === undefined ? make("span", { class: "note" }, "n/a") : typeof value !== "number" ? value
      : [make("span", { class: rivals[at] === top ? "figure best" : "figure" }, shown(at)), based && note(found[at][1])]);
    const remark = [about, values.includes(undefined) && `n/a: ${absent}`, !isRanked && lowered.length > 1 && "these cannot be ranked"].filter(Boolean).join("; ");
    rows.push(make("tr", {}, make("th", { scope: "row" }, name), values.map((value, at) => make("td", {}, cell(value, at))),
      make("td", { class: "note remark" }, remark)));
  }
  const header = make("tr", {}, make("td"), lowered.map((each) => make("th", { scope: "col" }, each.target)), make("td", { class: "remark" }));
  const failed = data.targets.filter((each) => each.error);
  return [
    make("ul", { class: "winners" }, winners),
    make("div", { class: "scrolls" }, make("table", { class: "comparison", style: `--targets:${lowered.length}` }, header, rows)),
    failed.map((t) => make("p", { class: "problem" }, `${t.target} does not lower: ${t.error}`)),
  ];
}

function remarks(target) {
  const { warnings, repairs, substitutions, widened, options, verification } = target.report, cause = verification?.[0]?.cause;
  const item = (kind, text) => make("li", { class: kind }, withoutFolders(text));
  const counted = (texts) => [...new Set(texts)].map((text) => `${texts.filter((each) => each === text).length} × ${text}`);
  const items = [
    outputChecks(target).filter((x) => x.problem).map((x) => item("problem", `${x.name} ${x.problem}`)),
    cause && item("problem", `The cause is the ${cause.kind} ${cause.name}, at ${cause.module} (${cause.source}). ${cause.detail}`),
    warnings.map((text) => item("warning", text)),
    counted(Object.values(widened).map((name) => `widened to ${name}, for accuracy`)).map((text) => item("", text)),
    repairs.map((x) => item("", `Repaired ${x.op} (${x.source}): ${x.action}, since ${x.problem}`)),
    counted(substitutions.map((x) => `${shortOp(x.op)} in ${x.precision}: ${x.reason}`)).map((text) => item("", text)),
  ].flat().filter(Boolean);
  const given = Object.entries({ ...options, ...target.choices }).filter(([, value]) => value !== null && value !== "");
  return [
    items.length ? make("ul", {}, items) : make("p", {}, "No warnings."),
    note("Options: ", given.map(([name, value]) => `${name}=${value}`).join(", ") || "the defaults"),
  ];
}

function refusals(ops, heading, remedy) {
  const kinds = new Map();
  for (const op of ops) {
    const key = JSON.stringify([op.op, op.source, op.reason]);
    const kind = kinds.get(key) ?? { ...op, share: 0, count: 0 };
    kinds.set(key, { ...kind, share: kind.share + op.share, count: kind.count + 1 });
  }
  const rows = [...kinds.values()].sort((a, b) => b.share - a.share).map((op) => [
    percent(op.share),
    [make("div", {}, `${op.count} × ${op.op}: ${op.reason}`),
      note(nodeNamed.has(op.name) && link(nodeNamed.get(op.name)), " ", line(op.source)), note(`${remedy}: ${op.advice}`)],
  ]);
  return rows.length > 0 && table(["work", heading], rows, { class: "refusals" });
}

const hostOps = (target) => [
  refusals(target.host_ops, "on the host", "To delegate it") || make("p", {}, "None."),
  refusals(target.on_fallback, "on the fallback", "To move it back"),
];
