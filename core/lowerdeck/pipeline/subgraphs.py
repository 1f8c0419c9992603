"""The program that a delegate call stands for, which runs in PyTorch and gives real numbers."""

from torch.export import ExportedProgram

from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.extract import extract
from lowerdeck.ir.program import results, user_inputs
from lowerdeck.ir.shapes import make_fake
from lowerdeck.ir.tracer import Traced, Tracer
from lowerdeck.pipeline import host
from lowerdeck.target import Partition


def real_subgraph(source: Editor, partition: Partition, *_: object) -> ExportedProgram:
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
        if isinstance(value.encoding, Encoding):
            with graph.inserting_before(graph.output_node()), tracer.recording(returned[index]):
                returned[index] = tracer.unwrap(
                    host.quantize(Traced(returned[index]), value.encoding)
                )
    graph.output_node().args = (tuple(returned),)
    return editor.finish()
