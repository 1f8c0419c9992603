"""The canonical form of each ATen op, written as PyTorch code for the tracer."""

from lowerdeck.forms import (  # noqa: F401
    draws,
    elementwise,
    flex_attention,
    layers,
    movement,
    reductions,
    spectra,
)
from lowerdeck.forms.table import FIRST_OUTPUT_FORMS, FORMS, KEPT

__all__ = ["FIRST_OUTPUT_FORMS", "FORMS", "KEPT"]
