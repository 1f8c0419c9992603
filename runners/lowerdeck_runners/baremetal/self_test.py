"""Writes the function with which firmware checks its own weights and results."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck.errors import InputError
from lowerdeck.execute import loading, tensor_files
from lowerdeck.pte import Pte
from lowerdeck_runners.baremetal.code import Code, Needs
from lowerdeck_runners.baremetal.methods import Method, Port
from lowerdeck_runners.baremetal.session import stored
from lowerdeck_runners.baremetal.tensors import Tensor

# A method's name, with its inputs and its outputs.
Trial = tuple[str, Sequence[Any], Sequence[Any]]


def trials(pte: Pte, artifacts: Mapping[str, bytes], given: Sequence[str]) -> list[Trial]:
    """One call of each method from the first state, as this machine computes it."""
    names, found = [name for name, plan in pte.plans.items() if plan.inputs], list[Trial]()
    if given and len(names) > 1:
        raise InputError(f"--self-test-input is for one method, and there are {len(names)}")
    executor, dice = loading.load(pte.data, pte.needs, artifacts), torch.Generator().manual_seed(0)
    for name in names:
        if given:
            inputs = tensor_files.read_inputs(pte, name, list(map(Path, given)))
        else:
            inputs = [_drawn(each, dice) for each in pte.inputs(name)]
        found.append((name, inputs, executor.run(name, inputs)))
    return found


def _drawn(like: Any, dice: torch.Generator) -> Any:
    """Wider integers may be indices, for which only 0 is safe."""
    if not hasattr(like, "shape"):
        return like
    values = torch.rand(like.shape, generator=dice)
    if like.dtype in (torch.int8, torch.uint8):
        values = values * 256 + torch.iinfo(like.dtype).min
    return like.laid_out(values.to(like.dtype))


def body(name: str, methods: Sequence[Method], given: Sequence[Trial], needs: Needs) -> list[str]:
    code = Code(needs)
    sums = [(array, len(data), f"{zlib.crc32(data)}u") for data, array in needs.constants.items()]
    if sums:
        code.call("ld_check_sums", code.declare("ld_checked_bytes", sums), len(sums))
    code.lines += ["if (!arena) return LD_BAD_ARENA;", f"LD_TRY({name}_reset());"]
    for method, inputs, outputs in given:
        number = [each.name for each in methods].index(method)
        for port, data in _pairs(methods[number].ports[0], inputs):
            code.lines.append(
                f"memcpy({code.expression(port)}, {code.expression(data)}, {port.nbytes});"
            )
        code.lines.append(f"LD_TRY({name}_run({number}));")
        for port, data in _pairs(methods[number].ports[1], outputs):
            kind = "floats" if port.dtype == torch.float32 else "bytes"
            code.call(f"ld_check_{kind}", port, data, port.nbytes)
    return [*code.lines, f"return {name}_reset();"]


def _pairs(ports: Sequence[Port], values: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    pairs = ((port.tensor, stored(port.tensor, x)) for port, x in zip(ports, tensors, strict=True))
    return [(slot, Tensor(data, 0, torch.uint8, (len(data),), (1,))) for slot, data in pairs]
