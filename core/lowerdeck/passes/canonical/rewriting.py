"""The rewrites that legalization uses, as a pass of their own."""

from collections.abc import Iterable
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.errors import InputError, Refusal
from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nesting import nest_regions
from lowerdeck.ir.tracer import Tracer
from lowerdeck.passes.canonical.forms import to_canonical_form
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.passes.managing.dialects import keeps_dialect
from lowerdeck.rewrites import REWRITES


class RewriteOps:
    """Canonicalizes, then applies the named shared rewrites wherever they fit, in that order."""

    def __init__(self, names: Iterable[str]) -> None:
        known = {rewrite.name: rewrite for rewrite in REWRITES}
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"no rewrite {unknown[0]!r}; choose from {', '.join(sorted(known))}")
        self._rewrites = [known[name] for name in names]

    def __call__(self, program: ExportedProgram) -> ExportedProgram:
        return keeps_dialect(self._rewrite)(program)

    def _rewrite(self, program: ExportedProgram) -> ExportedProgram:
        remove_mutation(program)
        editor = Editor(program)
        to_canonical_form(editor)
        editor.remove_dead_code()
        tracer = Tracer(editor, FORMS)
        for rewrite in self._rewrites:
            node: Any
            for node in [node for node in editor.graph.nodes if node.target in rewrite.ops]:
                try:
                    result, _ = tracer.expand(node, rewrite.bound_to(node.target))
                except Refusal:
                    continue
                editor.replace(node, result)
        return nest_regions(editor.finish())
