"""The rewrites that all backends share."""

from lowerdeck.rewrites import (  # noqa: F401
    arithmetic,
    attention,
    complex_numbers,
    convolution,
    counting,
    detection,
    frames,
    indexing,
    linear_algebra,
    losses,
    movement,
    pooling,
    recurrent,
    scans,
    selection,
    special,
)
from lowerdeck.rewrites.table import REWRITES, Rewrite, Rewrites

__all__ = ["REWRITES", "Rewrite", "Rewrites"]
