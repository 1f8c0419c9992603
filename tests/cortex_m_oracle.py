"""Runs a program on the executorch wheel's own Python implementations of its ops."""

from executorch.exir.memory import alloc
from torch.fx import Interpreter


class _Oracle(Interpreter):
    """Those implementations leave their results in any layout, and the program's are row-major."""

    def call_function(self, target, args, kwargs):
        result = super().call_function(target, args, kwargs)
        return result if target is alloc else result.contiguous()


def on_oracle(lowered, *inputs):
    program = lowered.edge.exported_program()
    given = program._graph_module_flat_inputs(inputs, {})
    return list(_Oracle(program.graph_module).run(*given))
