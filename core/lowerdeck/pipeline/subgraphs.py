"""The program that a delegate call stands for, which runs in PyTorch and gives real numbers."""

import torch
from torch.export import ExportedProgram

from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.extract import extract
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.program import results, user_inputs
from lowerdeck.ir.shapes import make_fake
from lowerdeck.ir.tracer import Traced, Tracer, emit
from lowerdeck.pipeline.host import kernels as host
from lowerdeck.target import Partition


def real_subgraph(source: Editor, partition: Partition) -> ExportedProgram:
    """Like the delegate, it takes and returns integers where values are quantized."""
    inputs, outputs = ([v.node for v in values] for values in (partition.inputs, partition.outputs))
    editor = Editor(extract(source, inputs, outputs), like=source)
    tracer, graph = Tracer(editor, host.HOST_FORMS), editor.graph
    for node, value in zip(user_inputs(editor.program), partition.inputs, strict=True):
        if isinstance(value.encoding, Encoding):
            node.meta["val"] = make_fake(editor.fake_mode, value.shape, value.stored_dtype)
            readers = list(node.users)
            with graph.inserting_before(min(readers)), tracer.recording(min(readers)):
                real = tracer.unwrap(host.dequantize(Traced(node), value.encoding))
            for reader in readers:
                reader.replace_input_with(node, real)
    returned = results(graph)
    for index, value in enumerate(partition.outputs):
        with graph.inserting_before(graph.output_node()), tracer.recording(returned[index]):
            # ExecuTorch takes a result's layout from its strides, and a delegate writes rows.
            result = emit(
                aten.clone.default, Traced(returned[index]), memory_format=torch.contiguous_format
            )
            if isinstance(value.encoding, Encoding):
                result = host.quantize(result, value.encoding)
            returned[index] = tracer.unwrap(result)
    graph.output_node().args = (tuple(returned),)
    return editor.finish()
