"""Calibrates methods that share state, where one method's calls prepare for another's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.state import Sharing, Slots
from lowerdeck.options import CalibrationMethod
from lowerdeck.quantize.calibration import Calibration, checked_calls


@dataclass(frozen=True)
class CallSequence:
    calls: Sequence[tuple[str, Any]] | None  # each a method's name and a batch
    sources: Mapping[str, ExportedProgram]
    examples: Mapping[str, list[Any] | None]
    slots: Mapping[str, Slots]


class SequenceCalibration(Calibration):
    """Takes its own method's batches. Between them, the others' calls are made in PyTorch.

    A method that is calibrated on its example is called on it at the end of the sequence. With no
    sequence at all, the examples are called in the methods' order.
    """

    def __init__(
        self, name: str, sequence: CallSequence, given: Any, method: CalibrationMethod
    ) -> None:
        """`given` is what the user gave for this method alone."""
        own = [batch for each, batch in sequence.calls or () if each == name]
        super().__init__(sequence.sources[name], sequence.examples[name], own or given, method)
        self._name, self._sequence = name, sequence
        self.sharing, self.sequence = Sharing(sequence.slots[name]), sequence.calls

    def stream(self, takes_nans: bool = False) -> Iterator[list[Any]]:
        self.sharing.values.clear()
        self._others: dict[str, Evaluator] = {}
        if self._batches is None:
            list(self._in_turn())
            for name, example in self._sequence.examples.items():
                if name == self._name or self._sequence.calls:
                    break
                self._call(name, [example] if example else [])
        yield from super().stream(takes_nans)

    def _in_turn(self) -> Iterator[Any]:
        for position, (name, batch) in enumerate(self._sequence.calls or (), 1):
            if name == self._name:
                yield batch
            else:
                source = self._sequence.sources[name]
                self._call(name, checked_calls(source, batch, f"call {position}"))

    def _call(self, name: str, calls: list[list[Any]]) -> None:
        slots = self._sequence.slots[name]
        if slots and self.sharing.slots and name not in self._others:
            self._others[name] = Evaluator(self._sequence.sources[name])
            self._others[name].sharing = Sharing(slots, self.sharing.values)
        for inputs in calls if name in self._others else ():
            self._others[name](inputs)
