"""The canonical form of each ATen op, written as PyTorch code for the tracer."""

from lowerdeck.forms import draws, elementwise, layers, movement, reductions, spectra  # noqa: F401
from lowerdeck.forms.table import FIRST_OUTPUT_FORMS, FORMS, KEPT

__all__ = ["FIRST_OUTPUT_FORMS", "FORMS", "KEPT"]
