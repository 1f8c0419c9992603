"""The rewrites that all backends share."""

from lowerdeck.rewrites import (  # noqa: F401
    arithmetic,
    attention,
    complex_numbers,
    convolution,
    detection,
    frames,
    indexing,
    movement,
    pooling,
    recurrent,
    scans,
    selection,
)
from lowerdeck.rewrites.table import REWRITES, Rewrite, Rewrites

__all__ = ["REWRITES", "Rewrite", "Rewrites"]
