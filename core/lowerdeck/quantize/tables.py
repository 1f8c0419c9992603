"""Chooses how an embedding table is stored, where its lookup does not compute in integers."""

import torch
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.half import fits_half
from lowerdeck.formats.schemes import Scheme, Weights
from lowerdeck.formats.weights import has_table
from lowerdeck.ir.nodes import arg, aten, shape_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.quantize.islands import in_integers
from lowerdeck.quantize.placer import Placer
from lowerdeck.quantize.weights import WeightStore, quantize_layer, quantized_constant

NIBBLE_KERNELS = ("quantized_decomposed::embedding_4bit.dtype_out", "aten::flip.out")
_SCALING_KERNELS = ("aten::_to_copy.out", "aten::mul.out")


def quantize_tables(placer: Placer, store: WeightStore) -> None:
    editor = placer.editor
    for node in editor.graph.find_nodes(op="call_function", target=aten.embedding.default):
        if not has_table(editor, node) or in_integers(node):
            continue
        if placement.on_target(node):
            if weights := placement.scheme_of(node).weights:
                quantize_layer(editor, node, weights, None, store)
        elif all(kernel in placer.host for kernel in _SCALING_KERNELS):
            _store_for_host(placer, node, store)


def _store_for_host(placer: Placer, node: Node, store: WeightStore) -> None:
    editor, scheme = placer.editor, _wanted(placer, node)
    table = editor.constants[arg(node)]
    if scheme and scheme.weights:
        quantize_layer(editor, node, _readable(placer, node, scheme.weights), None, store)
    elif scheme and scheme.half and fits_half(table):
        node.update_arg(
            0, quantized_constant(editor, node, table, table.half(), torch.ones(1, 1), 0, 16)
        )


def _wanted(placer: Placer, node: Node) -> Scheme | None:
    asked, targets = treatment_of(node), placer.targets
    if asked.precision:
        return next((each for each in targets.named_schemes if each.name == asked.precision), None)
    if given := asked.given_weights:
        kind = (
            Weights(given.bits, "block", given.block_size)
            if given.block_size
            else Weights(given.bits)
        )
        return Scheme("given", weights=kind) if given.bits <= 8 else None
    return targets.main.schemes[0]


def _readable(placer: Placer, node: Node, wanted: Weights) -> Weights:
    """The nearest format that the host's kernels read. One scale for all rows would lose much."""
    width, is_given = shape_of(arg(node))[1], treatment_of(node).given_weights is not None
    in_blocks = wanted.granularity == "block" and not width % wanted.block_size
    packs = not width % 2 and all(kernel in placer.host for kernel in NIBBLE_KERNELS)
    bits = 4 if wanted.bits == 4 and packs and (in_blocks or is_given) else 8
    if in_blocks and (bits == 4 or is_given):
        return Weights(bits, "block", wanted.block_size, wanted.scale_dtype)
    return Weights(bits, "channel")
