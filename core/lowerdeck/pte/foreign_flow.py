"""What it takes to be a partitioner in ExecuTorch's `to_backend`, and emit a stock delegate."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.pte import exir

# Turns a method's name and the program that ExecuTorch cut out into the blob and the named data.
Preprocess = Callable[[str, ExportedProgram], tuple[bytes, Mapping[str, Any]]]


def with_real_weights(program: ExportedProgram) -> dict[str, Any]:
    """A partitioner is shown fake weights, and rules read values. A fake's mode knows its own."""
    fakes = {id(data): data for data in program.state_dict.values() if isinstance(data, FakeTensor)}
    real: dict[int, torch.Tensor] = {}
    for mode in {fake.fake_mode for fake in fakes.values()}:
        converter = mode.fake_tensor_converter
        for data, number in list(converter.meta_converter.describer.lookup_tensor.items()):
            real[id(converter.tensor_memo.get(number))] = data
    found = {name: real.get(id(data), data) for name, data in program.state_dict.items()}
    if lost := [name for name, data in found.items() if isinstance(data, FakeTensor)]:
        raise InputError(f"the program holds no values for {lost[0]}")
    return found


class _DelegateId(str):
    """A stock delegate's id that leads `to_backend` to our compiler, and not to the stock one.

    `to_backend` picks the class whose name equals the id, and then writes that id to the program.
    So until the partition is compiled this equals our class's name, and from then on itself.
    """

    route: str | None

    def __eq__(self, other: object) -> bool:
        return (self.route or str(self)) == (getattr(other, "route", None) or str(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.route or str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Specs(list):
    """Compile specs, which are all that `to_backend` hands on from a partitioner to a compiler."""

    job: tuple[_DelegateId, Preprocess]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def delegation(backend_id: str, specs: Mapping[str, bytes], preprocess: Preprocess) -> Any:
    """A `DelegationSpec` for one partition."""
    routed, carrier = _DelegateId(backend_id), _Specs(CompileSpec(*pair) for pair in specs.items())
    routed.route, carrier.job = _compiler(backend_id).__name__, (routed, preprocess)
    return DelegationSpec(routed, carrier)


@functools.cache
def _compiler(backend_id: str) -> type:
    """One class for each id, since `to_backend` gives all of a class's partitions the same one."""

    def preprocess(program: ExportedProgram, specs: _Specs, method: str = "forward") -> Any:
        routed, compile_ = vars(specs).pop("job")
        routed.route = None
        blob, named_data = compile_(method, program)
        return PreprocessResult(blob, {}, exir.as_store_output(named_data))

    def for_methods(_: type, programs: Any, specs: Any) -> dict[str, list[Any]]:
        pairs = {name: zip(each, specs[name], strict=True) for name, each in programs.items()}
        return {name: [preprocess(*pair, name) for pair in each] for name, each in pairs.items()}

    members = {
        "preprocess_multimethod": classmethod(for_methods),
        "preprocess": staticmethod(preprocess),
        "copy_exported_program_for_preprocess": classmethod(lambda _, program, specs: program),
    }
    return type(BackendDetails)(f"Lowerdeck{backend_id}", (BackendDetails,), members)
