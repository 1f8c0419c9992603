"""`max_sram`: the same integers in less memory, and a figure that the firmware agrees with."""

import random
import re

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck import registry
from lowerdeck.pte import Pte
from lowerdeck_runners.baremetal import native
from lowerdeck_runners.baremetal.generate import generate
from toolkit import Lambda, needs_runner, target_or_skip


def lowered(model, x, name="cortex-m-int8", **options):
    target = registry.make_target(target_or_skip(name), **options)
    return lowerdeck.lower(model.eval(), (x,), target, calibration="example", verify=False)


def ram(program):
    return program.report.cost["sram_bytes"]


def least_for(model, x, name="cortex-m-int8", **options):
    with pytest.raises(lowerdeck.LoweringError, match="At the peak it runs") as error:
        lowered(model, x, name, max_sram=16, **options)
    return int(re.search(r"at least ([\d,]+) bytes", str(error.value))[1].replace(",", ""))


def convolution(dice, inputs, outputs, keeps_size=False, groups=1):
    taps, gap = (dice.choice([1, 3, 3, 5]), dice.choice([1, 3])), dice.choice([1, 1, 2])
    same = [gap * (each // 2) for each in taps]
    padding = same if keeps_size else [dice.randint(each // 2, each + 1) for each in same]
    stride = 1 if keeps_size else dice.choice([1, 1, 2, (3, 1)])
    return nn.Conv2d(inputs, outputs, taps, stride, padding, gap, groups)


def random_network(dice):
    layers, width = [], 3
    for _ in range(dice.randint(3, 5)):
        wide, kind = dice.choice([12, 16, 24]), dice.randrange(6) if layers else 0
        inner = nn.Sequential(
            convolution(dice, width, wide, True),
            nn.ReLU6(),
            convolution(dice, wide, wide, True, wide),
            nn.Conv2d(wide, width, 1),
        )
        options = [
            nn.Sequential(convolution(dice, width, wide), nn.ReLU()),
            Lambda(lambda x, inner: x + inner(x), inner=inner),
            Lambda(lambda x, inner: torch.cat([x, inner(x)], 1), inner=inner),
            nn.MaxPool2d(3, dice.choice([1, 2]), 1, ceil_mode=dice.random() < 0.3),
            nn.Sequential(nn.AvgPool2d((2, 1)), nn.Hardswish()),
            Lambda(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
        ]
        layers.append(options[kind])
        width = {0: wide, 2: 2 * width}.get(kind, width)
    return nn.Sequential(*layers, nn.Conv2d(width, 2, 1))


@pytest.mark.parametrize("name", ["cortex-m-int8", "cadence-int8"])
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 60))]
)
def test_random_network_keeps_its_budget_and_its_outputs(seed, name):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    model, x = random_network(dice), torch.randn(1, 3, dice.randint(70, 96), dice.randint(18, 24))
    options = {"integer_io": seed % 2 == 0 and name == "cortex-m-int8"}
    plain, least = lowered(model, x, name, **options), least_for(model, x, name, **options)
    assert least <= ram(plain)
    for budget in (least, dice.randint(least, ram(plain))):
        fitted = lowered(model, x, name, max_sram=budget, **options)
        assert ram(fitted) <= budget
        for each in (x, x.flip(2)):
            assert torch.equal(fitted.run(each)[0], plain.run(each)[0])


def bottleneck():
    wide = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, groups=32)
    return nn.Sequential(*wide, nn.ReLU(), nn.Conv2d(32, 2, 1))


def test_code_and_weights_do_not_grow_with_the_strips():
    from lowerdeck_runners.baremetal.kernels.cortex_m import KERNELS

    model, programs = bottleneck(), []
    for rows in (256, 1024):
        x = torch.randn(1, 3, rows, 16)
        budget = least_for(model, x, integer_io=True)
        assert budget < rows * 16 * 32 // 3
        programs.append(Pte(lowered(model, x, integer_io=True, max_sram=budget).buffer))
    short, tall = (len(each.plans["forward"].chains[0].instructions) for each in programs)
    plain = generate(Pte(lowered(model, x, integer_io=True).buffer), KERNELS)
    assert short == tall and generate(programs[1], KERNELS).weight_bytes < plain.weight_bytes + 16


def test_strips_of_a_sound_stay_within_their_tensors():
    from lowerdeck_runners.baremetal.kernels.cortex_m import KERNELS

    layers = nn.Conv1d(1, 32, 9, 2, 4), nn.ReLU(), nn.Conv1d(32, 2, 5, 4, 2)
    model, x = nn.Sequential(*layers), torch.randn(1, 1, 2000)
    plain, fitted = lowered(model, x), lowered(model, x, max_sram=16_000)
    checked = native.NativeExecutor(Pte(fitted.buffer), KERNELS, native.CHECKED)
    assert ram(plain) > 32_000 and torch.equal(checked.run("forward", [x])[0], plain.run(x)[0])
    with pytest.raises(lowerdeck.InputError, match="cannot run in strips"):
        _ = fitted.edge


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("ethos-u55", marks=needs_runner("corstone-300")),
        pytest.param("cadence-int8", marks=needs_runner("xtensa")),
    ],
)
def test_report_agrees_with_the_firmware(name, tmp_path):
    model, x = bottleneck(), torch.randn(1, 3, 64, 64)
    plain, budget = lowered(model, x, name, integer_io=True), 60_000
    fitted = lowered(model, x, name, integer_io=True, max_sram=budget)
    runner = registry.make_target(name).firmware_runner()
    manifest = runner.build(Pte(fitted.buffer), fitted.artifacts, tmp_path)
    assert manifest.sizes["arena"] == ram(fitted) <= budget < ram(plain)
    with runner.boot(Pte(fitted.buffer), fitted.artifacts, tmp_path) as board:
        assert torch.equal(fitted._running_on(lambda: board).run(x)[0], plain.run(x)[0])
    if name == "ethos-u55":
        assert "ld_copy" not in (tmp_path / "model.c").read_text()
