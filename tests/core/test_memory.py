"""The arena's plan is first fit, and costs little however many tensors are alive."""

import random
import sys
from types import SimpleNamespace

import pytest
import torch
from executorch.exir.passes import MemoryPlanningPass

import lowerdeck
from lowerdeck.pte.memory import ArenaPlanner
from lowerdeck.pte.width import LinearMemoryPlanning
from toolkit import export


def tensor(size, first, last):
    fields = {"allocated_memory": size, "lifetime": [first, last], "storage_base": None}
    return SimpleNamespace(realign=lambda alignment: None, **fields)


def by_trying_every_place(tensors, banks):
    places = {}
    for number, new in sorted(enumerate(tensors), key=lambda pair: -pair[1].allocated_memory):
        size, (first, last) = new.allocated_memory, new.lifetime
        others = [
            (bank, start, start + tensors[other].allocated_memory)
            for other, (bank, start) in places.items()
            if tensors[other].lifetime[0] <= last and first <= tensors[other].lifetime[1]
        ]
        places[number] = min(
            (bank, offset)
            for bank, limit in enumerate(banks, 1)
            for offset in (0, *(end for _, _, end in others))
            if offset + size <= limit
            if not any(b == bank and s < offset + size and offset < e for b, s, e in others)
        )
    return [places[number] for number in range(len(tensors))]


@pytest.mark.parametrize("banks", [[10**6], [200, 64, 10**6]])
def test_plan_is_first_fit(banks):
    for seed in range(30):
        draw = random.Random(seed)
        firsts, longest = draw.choices(range(70), k=40), draw.choice([1, 2, 8, 64])
        tensors = [tensor(16 * draw.randrange(6), n, n + draw.randrange(longest)) for n in firsts]
        ArenaPlanner(banks)(16, tensors, None, None, 0)
        assert [(x.mem_id, x.mem_offset) for x in tensors] == by_trying_every_place(tensors, banks)


def test_work_is_far_from_quadratic_in_the_width():
    def lines_run(width):
        count, before = 0, sys.gettrace()
        tensors = [tensor(16 << n % 3, n, width) for n in range(width)]

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            ArenaPlanner()(16, tensors, None, None, 0)
        finally:
            sys.settrace(before)
        return count

    # The tree gets deeper too. Quadratic work would be 100 times as much.
    assert lines_run(1000) < 30 * lines_run(100)


@pytest.mark.filterwarnings("error::SyntaxWarning")
def test_many_outputs_of_a_delegate_are_planned_as_executorch_would(monkeypatch):
    program = export(lambda x: sum((x + n).cumsum(1) for n in range(6)), torch.randn(2, 8))
    lowered = lowerdeck.lower(program)
    lowered.verify()
    monkeypatch.setattr(LinearMemoryPlanning, "run", MemoryPlanningPass.run)
    assert lowerdeck.lower(program).buffer == lowered.buffer
