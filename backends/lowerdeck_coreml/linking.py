"""Builds models again once all methods are compiled: to hold state, and to share weights."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowerdeck.errors import LoweringError, Refusal
from lowerdeck.target import Delegate
from lowerdeck_coreml import serialize
from lowerdeck_coreml.limits import Settings


@dataclass
class Model(Delegate):
    """A compiled partition, with the means to build it again for linking."""

    method: str = field(kw_only=True)
    # Gives a new MIL function, in which the buffers of `holds` are Core ML's state.
    build: Callable[[], Any] = field(kw_only=True)


def link(methods: Sequence[Sequence[Delegate]], settings: Settings, share_weights: bool) -> None:
    """The runtime describes a package's functions by method, so it holds one from each method."""
    ours = [[each for each in method if isinstance(each, Model)] for method in methods]
    rows = itertools.zip_longest(*ours) if share_weights else zip(itertools.chain(*ours))
    for models in (list(filter(None, row)) for row in rows):
        if len(models) == 1 and not models[0].holds:
            models[0].linked = None
            continue
        try:
            linked_calls = serialize.to_delegates({m.method: m.build() for m in models}, settings)
        except Refusal as refusal:
            wanted = "share weights" if len(models) > 1 else "keep its state in Core ML"
            names = " and ".join(model.method for model in models)
            raise LoweringError(f"{names} cannot {wanted}: {refusal}", "compile") from None
        for model, linked in zip(models, linked_calls, strict=True):
            model.linked, model.artifacts = linked, linked.artifacts
