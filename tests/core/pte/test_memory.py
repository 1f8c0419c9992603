"""The arena's plan is first fit, and costs little however many tensors are alive."""

import random
import sys

import pytest

from lowerdeck.pte.memory import Block, place


def by_trying_every_place(tensors, banks):
    places = {}
    for number, new in sorted(enumerate(tensors), key=lambda pair: -pair[1].size):
        size, first, last = new.size, new.first, new.last
        others = [
            (bank, start, start + tensors[other].size)
            for other, (bank, start) in places.items()
            if tensors[other].first <= last and first <= tensors[other].last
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
        tensors = [Block(16 * draw.randrange(6), n, n + draw.randrange(longest)) for n in firsts]
        place(tensors, 200, banks)
        assert [(x.arena, x.offset) for x in tensors] == by_trying_every_place(tensors, banks)


def test_work_is_far_from_quadratic_in_the_width():
    def lines_run(width):
        count, before = 0, sys.gettrace()
        tensors = [Block(16 << n % 3, n, width) for n in range(width)]

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            place(tensors, width)
        finally:
            sys.settrace(before)
        return count

    # The tree gets deeper too. Quadratic work would be 100 times as much.
    assert lines_run(1000) < 30 * lines_run(100)
