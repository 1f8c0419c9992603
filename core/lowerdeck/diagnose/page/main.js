// The page, in the order of the questions that it answers.
document.body.append(make("nav"));
section("summary", "Targets", lowered.length > 1 && "The best of each row is in bold.", comparison());
section("remarks", "Warnings and options", "", sideBySide(remarks));
section("costs", "Costliest layers", "", sideBySide(costliest));
section("host", "Host ops", "Work is counted in multiply-adds and elements, and is not a time.", sideBySide(hostOps));
const axis = errorAxis();
section("errors", "Accuracy by layer",
  "Higher is better. The line is the lowered program against float, up to each op. A layer's figure alone is what quantizing just that layer leaves.",
  sideBySide((target) => errors(target, axis)));
section("graph", "Graph", "Ops run from top to bottom. For the selected row, blue arcs bring its inputs and orange ones take its outputs.", graph());
section("times", "Lowering time", "", sideBySide(times));
addEventListener("popstate", follow);
if (location.hash) follow();
