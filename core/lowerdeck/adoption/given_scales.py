"""The pipeline for a model that brings its own scales, since this flow has no data to find any."""

from collections.abc import Collection

from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import LoweringError
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.origin import origin_of
from lowerdeck.pipeline.driver import Driver
from lowerdeck.pipeline.host import Host
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.calibration import Calibration, Statistics
from lowerdeck.quantize.islands import in_integers
from lowerdeck.target import Target


class _Unscaled(LoweringError):
    pass


class _NoData(Calibration):
    def statistics(
        self, editor: Editor, nodes: Collection[Node], mask_carriers: Collection[Node]
    ) -> dict[Node, Statistics]:
        """Each op that makes or reads a value with no scale is to stay float."""
        if not (computed := [node for node in nodes if node not in editor.constants]):
            return super().statistics(editor, nodes, mask_carriers)
        ops = (op for node in computed for op in ([node] if in_integers(node) else node.users))
        origins = {origin_of(op) for op in ops if in_integers(op)}
        if all(origin.precision == "float" for origin in origins):
            raise LoweringError(f"the model has no scale for {origin_of(computed[0])}", "quantize")
        for origin in origins:
            origin.precision = "float"
        raise _Unscaled("some ops have no scales")


class GivenScales(Pipeline):
    def __init__(self, program: ExportedProgram, target: Target, host: Host) -> None:
        data = _NoData(program, None, None, "minmax")
        super().__init__("forward", program, Targets(target), host, data, Driver())

    def final_graph(self) -> Editor:
        while True:
            try:
                return super().final_graph()
            except _Unscaled:
                continue
