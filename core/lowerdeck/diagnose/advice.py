"""What would get an op delegated, from the op itself and the reason that it was not."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram

from lowerdeck import registry
from lowerdeck.api import lower
from lowerdeck.driver.summary import host_reasons
from lowerdeck.errors import InputError, LowerdeckError
from lowerdeck.frontend.target_choice import targets_by_method
from lowerdeck.options import EXAMPLE, Options
from lowerdeck.pipeline.legalize import KEPT_REASON
from lowerdeck.util import progress

# The targets that compute on the host's own processor: a microcontroller's, or any other.
_FALLBACKS = ("cortex-m-int8", "xnnpack-fp32")
_REDUCE = "`lowerdeck reduce` isolates the fault"
# A pattern's groups fill its advice, and so do the op, its module and its operands' types.
_ADVICE = (
    (KEPT_REASON, "leave it out of keep_on_host"),
    ("is miscompiled|rejects|failed", f"change the sizes or options of {{where}}; {_REDUCE}"),
    (r"to stay (\w+)", "take {where} out of precision, or choose a target that has {0}"),
    ("not worth", "nothing: it joins a partition once an op next to it is delegated"),
    ("as long as on the host", "nothing: at this size, {where} is quicker where it is"),
    ("depends on the data", "give {where} fixed sizes, such as by masking with torch.where"),
    ("dynamic|fixed s", "export the model so that {operands} has fixed sizes"),
    (
        r"torch\.(u?int\d+|bool|float64|bfloat16|complex\d+)|int64|on floats",
        "compute {where} in float32: it reads {operands} and gives {results}",
    ),
    (r"\brank\b", "reshape {operands} to fewer dimensions before {where}"),
    ("fp16", "keep the numbers of {where} within fp16's range, or give it another precision"),
    ("scales", "calibrate on more typical data, or give {where} a wider precision"),
    (
        "constant|computed at run time",
        "make the weights or indices of {where} parameters or buffers",
    ),
    ("no computed tensor", "compute {where} once, and register the result as a buffer"),
    (r"its argument (\w+)", "leave the argument {0} of {where} at its default"),
)
# Ways to do without an op, for when a target has neither it nor the pieces of our rewrites.
_OTHER_WAYS = {
    "cumsum": "multiply by a constant triangular matrix of ones",
    "cumprod": "for positive values, take the exp of a sum of logs",
    "sort|argsort|kthvalue|median": "if only the largest or the least is needed, use amax or amin",
    "topk|argmax|argmin": "return the scores, and pick from them in the application",
    "nonzero|masked_select|unique.*": "keep all the elements, and mask them with torch.where",
    "gather|index|take.*|embedding": "for a small table, multiply it by one-hot rows",
    "scatter.*|index_put|index_add": "build the result with torch.where or torch.cat",
    "grid_sampler.*": "if the grid is constant, it is a resize or a matrix product",
    "rand.*|bernoulli|multinomial|normal": "make the random numbers an input",
    "cond": "compute both branches, and choose with torch.where",
    "(bitwise|logical)_.*": "keep the mask as floats of 0 and 1, and use arithmetic on it",
    "erf|erfc": "approximate it with tanh",
}


def advice_for(reason: str, op: Mapping[str, Any], graph: Mapping[str, Any]) -> str:
    """`op` is one of the ops of `graph`, which is from `model_graph`."""
    name = op["op"].split(".")[-2:][0].rstrip("_")
    sources = [graph["inputs"][at] for at in op["inputs"]] + [
        graph["ops"][at] for at in op["reads"]
    ]
    facts = {
        "where": f"{name} in {op['modules'][-1]}" if op["modules"] else name,
        "operands": " and ".join(x for each in sources for x in each["gives"]) or "constants",
        "results": " and ".join(op["gives"]) or "nothing",
    }
    for pattern, advice in _ADVICE:
        if found := re.search(pattern, reason):
            return advice.format(*found.groups(), **facts)
    # An op that was tried in pieces ends its reason with the piece that was refused.
    lacking = re.search(r"the target has no (\S+)$", reason)
    if not lacking:
        return "change {where}, which reads {operands}, to meet that limit".format(**facts)
    ways = [way for pattern, way in _OTHER_WAYS.items() if re.fullmatch(pattern, name)]
    if not ways and any(graph["ops"][at] is op for x in graph["outputs"] for at in x["reads"]):
        ways = [f"return what {name} reads, and finish in the application"]
    return ", or ".join([*ways, f"add a rule or a rewrite for {lacking[1]}"])


def try_fallback(options: Options, source: ExportedProgram) -> tuple[str, set[str]] | None:
    """A fallback that suits the target, and the ops that a lowering with it leaves on the host."""
    if options.fallback or options.target.shares_processor:
        return None
    for name in _FALLBACKS:
        try:
            registry.backend_of(name)
            targets_by_method(["forward"], options.target, name)
        except InputError:
            continue
        # Only where the ops go matters, so the options that search for accuracy are left out.
        kept = ("keep_on_host", "precision", "runner", "passes", "max_detections")
        trial = Options(
            options.target,
            fallback=name,
            calibration=EXAMPLE,
            verify=False,
            **{key: getattr(options, key) for key in kept},
        )
        try:
            with progress.hidden(), warnings.catch_warnings(action="ignore"):
                plan = lower(source, **trial.as_arguments())._methods["forward"].plan
        except LowerdeckError:
            return None
        return name, {origin.name for origin in host_reasons(plan)}
    return None
