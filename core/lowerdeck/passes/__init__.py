"""The shared passes. Each edits an `ExportedProgram` in place and returns it, in its dialect."""

from lowerdeck.passes.canonical.batch_norm import fuse_batch_norm
from lowerdeck.passes.canonical.folding import fold_constants
from lowerdeck.passes.canonical.forms import canonicalize
from lowerdeck.passes.canonical.rewriting import RewriteOps
from lowerdeck.passes.layout.permutes import remove_permutes

__all__ = ["RewriteOps", "canonicalize", "fold_constants", "fuse_batch_norm", "remove_permutes"]
