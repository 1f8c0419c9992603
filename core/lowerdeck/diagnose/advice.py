"""What would get an op delegated, from the reason that it was not."""

import re

from lowerdeck.pipeline.legalize import KEPT_REASON

_ADVICE = (
    (KEPT_REASON, "leave it out of keep_on_host"),
    ("is miscompiled", "change its sizes or options; `lowerdeck reduce` isolates the fault"),
    ("to stay float", "leave it out of precision, or choose a target that has float"),
    ("not worth", "nothing: it joins a partition once an op next to it is delegated"),
    ("depends on the data", "compute with fixed sizes, such as by masking with torch.where"),
    ("dynamic|fixed s", "export the model with a fixed size in that dimension"),
    (r"torch\.(u?int|bool|float64|bfloat|complex)|int64|on floats", "compute it in float32"),
    (r"\brank\b", "reshape so that its operands have fewer dimensions"),
    ("fp16", "keep its numbers within fp16's range, or give it another precision"),
    ("scales", "calibrate on more typical data, or give it a wider precision"),
    ("constant|computed at run time", "make its weights or indices parameters or buffers"),
    ("no computed tensor", "compute it once, and register the result as a buffer"),
    ("its argument", "leave that argument at its default"),
    ("rejects|failed", "change its sizes or options; `lowerdeck reduce` isolates a vendor's fault"),
)


def advice_for(reason: str) -> str:
    for pattern, advice in _ADVICE:
        if re.search(pattern, reason):
            return advice
    if reason.startswith("the target has no"):
        return "write it with supported ops, or add a rule or a rewrite for it"
    return "change its sizes or options to meet that limit"
