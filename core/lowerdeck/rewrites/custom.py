"""A user's own op that has no kernel, as the Python function that defines it."""

import functools
from typing import Any

from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

from lowerdeck.errors import Refusal
from lowerdeck.ir.tracer import from_pytorch
from lowerdeck.rewrites.table import Rewrite

ADVICE = "give it an out variant, and it stays a call of your own kernel"


def own_definition(op: Any) -> list[Rewrite]:
    definition = OPDEFS.get(op.name()) if isinstance(op, OpOverload) else None
    return [_traced(op, definition._init_fn)] if definition else []


@functools.cache
def _traced(op: OpOverload, function: Any) -> Rewrite:
    def its_python_definition(*args: Any, **kwargs: Any) -> Any:
        try:
            return from_pytorch(function)(*args, **kwargs)
        except Refusal as refusal:
            raise Refusal(f"its definition cannot be traced ({refusal}): {ADVICE}") from None

    return Rewrite((op,), its_python_definition)
