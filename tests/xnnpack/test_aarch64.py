"""The host runner, cross-built for Arm Linux, in QEMU. The suite's aarch64 flows do the rest."""

import json

import numpy as np
import pytest
import torch
from elftools.elf.elffile import ELFFile

from lowerdeck_runners.host import aarch64
from lowerdeck_xnnpack.flows import AARCH64_FLOWS
from toolkit import assert_matches, assert_passes, lowered_case

MISSING = [r.install for r in (*aarch64.FOR_BUILDING, *aarch64.FOR_RUNNING) if not r.is_present()]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(MISSING), reason="; ".join(MISSING))]


def test_commands_build_and_run_for_arm(cli, tmp_path):
    lowered, model, inputs = lowered_case("model/host_op_between")
    lowered.save(path := tmp_path / "m.pte")
    status, out, err = cli("runner", "build", path, "--arch", "aarch64", "--json")
    assert status == 0, err
    with (tmp_path / "m-host" / json.loads(out)["executable"]).open("rb") as file:
        assert ELFFile(file).get_machine_arch() == "AArch64"
    torch.save(inputs, tmp_path / "x.pt")
    flags = ("--runner", "host", "--arch", "aarch64", "--cpu", "cortex-a53")
    status, _, err = cli("run", path, tmp_path / "x.pt", *flags, "-o", tmp_path / "y.npz")
    assert status == 0, err
    assert_matches(list(map(torch.tensor, np.load(tmp_path / "y.npz").values())), model(*inputs))


@pytest.mark.parametrize("case", ["model/classifier", "model/mutable_buffer"])
@pytest.mark.parametrize("flow", AARCH64_FLOWS, ids=lambda flow: flow.name)
def test_flow(flow, case):
    assert_passes(flow.name, case)
