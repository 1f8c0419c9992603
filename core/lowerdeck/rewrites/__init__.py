"""The rewrites that all backends share."""

from lowerdeck.rewrites import (  # noqa: F401
    arithmetic,
    attention,
    complex_numbers,
    convolution,
    indexing,
    movement,
    pooling,
    recurrent,
    selection,
)
from lowerdeck.rewrites.table import REWRITES, Rewrite, Rewrites

__all__ = ["REWRITES", "Rewrite", "Rewrites"]
