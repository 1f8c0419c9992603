"""The runs in PyTorch that an emitted program is compared with."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from lowerdeck import constants
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.eager import Eager
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator, as_refusal
from lowerdeck.ir.lengths import axes_from_data, lengths_around
from lowerdeck.ir.marks import CHOOSES, is_marked
from lowerdeck.ir.nodes import arg, aten, is_float, is_tensor
from lowerdeck.ir.opsets import NMS
from lowerdeck.ir.program import results, user_inputs, user_outputs, written_inputs
from lowerdeck.ir.stand_ins import detections_cut
from lowerdeck.ir.state import Sharing
from lowerdeck.passes.canonical.forms import to_canonical_form
from lowerdeck.passes.lengths.bounds import MAX_DETECTIONS
from lowerdeck.passes.managing.checks import float_bar
from lowerdeck.passes.managing.stages import StageRunner
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize import pt2e

_CHOOSING = (
    aten.argmax.default,
    aten.argmin.default,
    aten.topk.default,
    aten.sort.default,
    aten.sort.stable,
    aten.max.dim,
    aten.min.dim,
)


class _OnlyDefinite(TorchFunctionMode):
    """Makes `cholesky_ex` refuse a matrix that has no factor, for which its result is undefined."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_factor = op in (torch.linalg.cholesky_ex, aten.linalg_cholesky_ex.default)
        return op(*args, **(kwargs or {}) | ({"check_errors": True} if is_factor else {}))


class Subject:
    """One method under test: its graphs, and what can be asked of its outputs."""

    def __init__(self, method: LoweredMethod) -> None:
        self.method, self.final = method, method.plan.editor.program
        self.written, nodes = written_inputs(self.final), list(self.final.graph.nodes)
        self.has_state = len(constants.mutated_targets(self.final)) > len(self.written)
        self.came_quantized = pt2e.came_quantized(method.source)
        self.is_quantized = self.came_quantized or any(
            node.target in (ops.FAKE_QUANTIZE, *placement.ATTACHED) for node in nodes
        )
        schemes = {placement.scheme_of(n) for n in nodes if placement.on_target(n)}
        self.float_db = float_bar(self.final)
        self.needed_db = min([self.float_db, *(scheme.needed_db for scheme in schemes)])
        returned = user_outputs(self.final, results(self.final.graph))
        self.results = returned + [None] * len(self.written)
        self._detects = any(n.target == NMS for n in method.pipeline.canonical.graph.nodes)
        self._factors = bool(
            method.pipeline.canonical.graph.find_nodes(
                op="call_function", target=aten.linalg_cholesky_ex.default
            )
        )

    def exact(self) -> Eager | Evaluator:
        """The model, or where the model itself rounds, the nearest thing to it that does not.

        It raises `ModelRefuses` for inputs that the model does not take.
        """
        rounds = self.came_quantized or self.method.was_widened
        run = Evaluator(self._unrounded_source) if rounds else self.method.pytorch()
        run.around_model = as_refusal
        return run

    @functools.cached_property
    def _unrounded_source(self) -> ExportedProgram:
        return self.method.without_own_rounding()

    @functools.cached_property
    def in_own_types(self) -> ExportedProgram:
        """The canonical graph of a 16-bit model, had it not been widened."""
        editor = Editor(self.method.prepare(StageRunner()))
        to_canonical_form(editor)
        return editor.finish()

    def as_lowered(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile torchvision keeps to `max_detections`, and breaks ties as `nms` does."""
        if not self._detects:
            return _OnlyDefinite() if self._factors else contextlib.nullcontext()
        return detections_cut(self.final.graph_module.meta.get(MAX_DETECTIONS))

    def picked_axis(self, index: int) -> int | None:
        """That along which the data decides an output's length."""
        result = self.results[index]
        return next(iter(axes_from_data(result)), None) if is_tensor(result) else None

    def name(self, index: int) -> str:
        extra = index - len(self.results) + len(self.written)
        if extra < 0:
            return f"output {index}"
        return f"input {user_inputs(self.method.source)[self.written[extra]].name}"

    def step(self, index: int) -> float | None:
        """Of the integer grid on which an output leaves the target."""
        result = self.results[index]
        is_converted = isinstance(result, Node) and result.target is ops.DEQUANTIZE
        grid = encoding_of(arg(result)) if is_converted else None
        return grid.scale if grid else None

    def is_choice(self, index: int) -> bool:
        """Whether an integer output is made from positions, such as `argmax` gives."""
        result = self.results[index]
        stack, seen = [result] if isinstance(result, Node) else [], set[Node]()
        while stack:
            node = stack.pop()
            if node.target in _CHOOSING or is_marked(node, CHOOSES) or lengths_around(node):
                return True
            if node not in seen and not is_float(node):
                seen.add(node)
                stack += node.all_input_nodes
        return False


@dataclass(eq=False)
class Call:
    """One call of a method, with PyTorch's results."""

    subject: Subject
    inputs: Sequence[Any]
    expected: list[Any]
    earlier: Sequence["Call"] = ()  # the calls whose state it starts from
    # Empty for the example, and for inputs that the user gave.
    label: str = ""
    is_made_up: bool = False


class Chain:
    """Runs calls in PyTorch, one way for all methods, with their state carried between them."""

    def __init__(self, start: Callable[[Subject], Eager | Evaluator]) -> None:
        self._start = start
        self._runs: dict[str, Eager | Evaluator] = {}
        self._state: dict[str, Tensor] = {}

    def __call__(self, subject: Subject, inputs: Sequence[Any]) -> list[Any]:
        """The call's outputs, and then the inputs that it wrote to."""
        method = subject.method
        if method.name not in self._runs:
            self._runs[method.name] = self._start(subject)
            self._runs[method.name].sharing = Sharing(method.slots, self._state)
        run = self._runs[method.name]
        with subject.as_lowered():
            outputs = run(inputs)
        return outputs + [run.inputs_after[position] for position in subject.written]


class Replay:
    """A `Chain` that makes each call when its results are first asked for, and keeps them."""

    def __init__(self, start: Callable[[Subject], Eager | Evaluator]) -> None:
        self._chain, self._results = Chain(start), dict[Call, list[Any]]()

    def __call__(self, call: Call) -> list[Any]:
        for each in (*call.earlier, call):
            if each not in self._results:
                self._results[each] = self._chain(each.subject, each.inputs)
        return self._results[call]
