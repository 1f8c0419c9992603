"""The shared passes. Each edits an `ExportedProgram` in place and returns it, in its dialect."""

from lowerdeck.passes.batch_norm import fuse_batch_norm
from lowerdeck.passes.canonical import canonicalize
from lowerdeck.passes.folding import fold_constants
from lowerdeck.passes.permutes import remove_permutes
from lowerdeck.passes.rewriting import RewriteOps

__all__ = ["RewriteOps", "canonicalize", "fold_constants", "fuse_batch_norm", "remove_permutes"]
