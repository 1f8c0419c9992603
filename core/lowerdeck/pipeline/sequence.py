"""The pipeline's passes, in order. Partitioning, compiling and emitting follow them."""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.formats.schemes import FP32
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.program import copy_program
from lowerdeck.passes.attention.fusion import ATTENTION, take_attention_apart, use_cache_kernels
from lowerdeck.passes.canonical.batch_norm import fold_into_weights
from lowerdeck.passes.canonical.cleanup import merge_duplicates
from lowerdeck.passes.canonical.exactness import mark_exact, mark_exact_angles
from lowerdeck.passes.canonical.experts import split_experts
from lowerdeck.passes.canonical.float_types import compute_in_fp32, has_other_floats
from lowerdeck.passes.canonical.forms import to_canonical_form
from lowerdeck.passes.canonical.mutation import drop_unread_state
from lowerdeck.passes.canonical.pixels import take_pixels_as_integers
from lowerdeck.passes.canonical.recurrences import loop_recurrences
from lowerdeck.passes.canonical.splitting import split_sliced_layers
from lowerdeck.passes.layout.permutes import cancel_across_reshapes
from lowerdeck.passes.lengths.bounds import bound_lengths
from lowerdeck.passes.lengths.padding import pad_lengths
from lowerdeck.passes.managing.manager import OwnPass
from lowerdeck.passes.managing.stages import StageRunner
from lowerdeck.passes.signals.complex_numbers import split_complex_values
from lowerdeck.passes.signals.power_spectra import mark_energies
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.pipeline.layout import expose_input_layouts, lay_out
from lowerdeck.pipeline.legalize import Legalizer
from lowerdeck.quantize import pt2e
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.insert import quantize
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.target import Target


def canonicalize(
    program: ExportedProgram,
    targets: Targets,
    host: Host,
    stages: StageRunner,
    rewrites: Sequence[OwnPass] = (),
) -> ExportedProgram:
    """Turns a working copy into the canonical graph, from which every attempt starts."""
    target, quantizes = targets.main, any(not each.schemes[0].is_float for each in targets)
    mixes = quantizes and any(scheme.is_float for scheme in targets.named_schemes)
    came_quantized, types = pt2e.came_quantized(program), foreign_floats(target)
    takes_bytes = bool(target.schemes[0].activations) and host.dequantizes and not came_quantized
    passes = [
        host.takes_new_ops
        and has_other_floats(program, types)
        and OwnPass("compute_in_fp32", lambda e: compute_in_fp32(e, types), keeps_results=False),
        came_quantized and OwnPass("import_scales", lambda e: pt2e.import_scales(e, not quantizes)),
        OwnPass("canonicalize", to_canonical_form),
        OwnPass("bound_lengths", bound_lengths),
        OwnPass("drop_unread_state", drop_unread_state),
        target.shares_processor
        and host.works_on_caches
        and OwnPass("use_cache_kernels", use_cache_kernels),
        not target.rules.get(ATTENTION) and OwnPass("take_attention_apart", take_attention_apart),
        host.takes_new_ops and OwnPass("loop_recurrences", lambda e: _loop_recurrences(e, target)),
        OwnPass("split_complex_values", lambda e: split_complex_values(e, _widest(target))),
        OwnPass("mark_energies", lambda e: mark_energies(e.graph, FP32 in target.named_schemes)),
        OwnPass("mark_exact", lambda editor: mark_exact(editor, not target.integer_io)),
        OwnPass("fuse_batch_norm", fold_into_weights),
        host.takes_new_ops
        and OwnPass("split_experts", lambda e: split_experts(e, target.shares_processor)),
        takes_bytes
        and host.takes_new_ops
        and OwnPass("take_pixels_as_integers", take_pixels_as_integers),
        came_quantized and mixes and OwnPass("respect_float_ops", pt2e.respect_float_ops),
        OwnPass("split_sliced_layers", split_sliced_layers),
        OwnPass("pad_lengths", lambda editor: pad_lengths(editor, not target.dynamic_shapes)),
        host.reads_channels_last and OwnPass("expose_input_layouts", expose_input_layouts),
        OwnPass(f"{target.name}.prepare", target.prepare),
        (other := targets.fallback) and OwnPass(f"{other.name}.prepare", other.prepare_as_fallback),
        # By now a target may have made tables of them.
        OwnPass("mark_exact_angles", mark_exact_angles),
        OwnPass("remove_permutes", cancel_across_reshapes),
        OwnPass("merge_duplicates", merge_duplicates),
    ]
    editor = Editor(program)
    stages.run("canonicalize", [each for each in passes if each], editor)
    for each in rewrites:  # Each was made for a finished copy, and knows nodes by position.
        editor = Editor(copy_program(editor.finish()))
        stages.run("canonicalize", [each], editor)
    return editor.finish()


def placing(
    legalizer: Legalizer, calibration: Calibration, tuning: Tuning
) -> dict[str, list[OwnPass]]:
    """The passes that make the final graph from a copy of the canonical one, by stage."""
    targets, legalize = legalizer.targets, OwnPass("legalize", lambda _: legalizer.run())
    return {
        "legalize": [legalize],
        "layout": [
            OwnPass("layout", lambda editor: lay_out(editor, targets)),
            *(OwnPass(f"{target.name}.optimize", target.optimize) for target in targets),
            legalize,
            OwnPass("gather_on_fallback", lambda _: legalizer.gather_on_fallback()),
        ],
        "quantize": [OwnPass("quantize", lambda _: quantize(legalizer, calibration, tuning))],
    }


def foreign_floats(target: Target) -> list[torch.dtype]:
    """An fp16 target takes an fp16 model as it is."""
    is_fp16 = target.schemes[0].half and target.schemes[0].is_float
    return [torch.bfloat16, torch.float64, *[torch.float16] * (not is_fp16)]


def _widest(target: Target) -> str | None:
    """The `precision` that loses least, on a target that would otherwise quantize."""
    if target.schemes[0].is_float:
        return None
    widest = max(target.named_schemes, key=lambda scheme: scheme.width)
    return widest.name if widest.activations and widest != target.schemes[0] else "float"


def _loop_recurrences(editor: Editor, target: Target) -> None:
    def precision(node: Node) -> str | None:
        best = target.schemes_for(node)[0]
        return None if best == target.schemes[0] else best.name

    loop_recurrences(editor, target.longest_unrolled, precision)
