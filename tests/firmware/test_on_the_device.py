"""What users with a board get: the check through their own means, a self-test, and Make."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck.execute.stock import StockExecutor
from toolkit import Lambda, needs_runner, target_or_skip

MARK = 0.7109375


def network():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).eval()
    model[2].weight.data[1, 3] = MARK
    return model, (torch.randn(4, 8),)


def damaged(program):
    return program.replace(*(torch.tensor(x).numpy().tobytes() for x in (MARK, -MARK)))


def test_function_is_judged_and_the_damaged_op_is_found():
    lowered = lowerdeck.lower(*network())
    right, wrong = StockExecutor(lowered.buffer), StockExecutor(damaged(lowered.buffer))
    assert lowered.verify(run=lambda *call: right.run(*call)[0].numpy())[0].outputs[0].snr_db > 80
    with pytest.raises(lowerdeck.VerificationError, match=r"on the device, .*take `program`"):
        lowered.verify(run=wrong.run)
    with pytest.raises(lowerdeck.VerificationError, match=r"aten\.linear\.default in 2 "):
        lowered.verify(run=lambda *call, program: StockExecutor(damaged(program)).run(*call))


SCRIPT = """
import pathlib, struct, subprocess, sys
program = pathlib.Path(sys.argv[3])
old, new = (struct.pack("f", x) for x in ({0}, float(sys.argv[2])))
program.write_bytes(program.read_bytes().replace(old, new))
sys.exit(subprocess.run([sys.argv[1], *sys.argv[3:]]).returncode)
"""


@needs_runner("host")
def test_command_with_the_host_runners_arguments(cli, tmp_path):
    torch.export.save(torch.export.export(*network()), model := tmp_path / "m.pt2")
    assert cli("lower", model, "-o", tmp_path / "m.pte")[0] == 0
    assert cli("runner", "build", tmp_path / "m.pte", "-o", tmp_path / "runner")[0] == 0
    (tmp_path / "device.py").write_text(SCRIPT.format(MARK))
    command = f"{sys.executable} {tmp_path}/device.py {tmp_path}/runner/lowerdeck-runner"
    assert cli("lower", model, "--device-command", f"{command} {MARK}")[0] == 0
    status, _, error = cli(
        "lower", model, "--device-command", f"{command} 0", "-o", tmp_path / "no.pte"
    )
    assert status == 1 and "on the device" in error and not (tmp_path / "no.pte").exists()
    assert cli("lower", model, "--device-command", tmp_path / "none")[0] == 2


MAIN = '#include "model.h"\nint main(void) { model_init(); return model_self_test(); }\n'
MAKEFILE = """include firmware/sources.mk
app: app.c $(MODEL_SOURCES)
\t$(CC) $(MODEL_CFLAGS) $^ $(MODEL_LDFLAGS) $(MODEL_LDLIBS) -o $@
"""


@needs_runner("mps2")
def test_self_test_in_a_project_that_uses_make(cli, tmp_path):
    model, inputs = network()
    model = Lambda(lambda x, model: model(x).cumsum(1), model=model).eval()
    lowered = lowerdeck.lower(model, inputs, target_or_skip("cortex-m-int8"), calibration=[inputs])
    lowered.save(pte := tmp_path / "m.pte")
    folder, flags = tmp_path / "firmware", ("--runner", "mps2", "--self-test")
    assert cli("runner", "build", pte, "-o", folder, *flags)[0] == 0
    torch.save(inputs, tmp_path / "x.pt")
    assert cli("run", pte, tmp_path / "x.pt", *flags)[0] == 0
    (tmp_path / "app.c").write_text(MAIN)
    (tmp_path / "Makefile").write_text(MAKEFILE)

    def status_with(name, pattern, replacement):
        text = (folder / name).read_text()
        (folder / name).write_text(re.sub(pattern, replacement, text, count=1))
        subprocess.run(["make", "-B"], cwd=tmp_path, check=True, capture_output=True)
        (folder / name).write_text(text)
        return subprocess.run([tmp_path / "app"]).returncode

    assert status_with("model.c", "nothing", "") == 0
    assert status_with("model_data.c", r"(\n    \"[^\n]*?)\\3", r"\1\\2") == 7
    assert status_with("model.c", r"LD_TRY\(ld_packed_convolution.*", "") == 8


@needs_runner("mps2")
def test_build_holds_firmware_to_its_budgets(cli, tmp_path):
    torch.export.save(torch.export.export(*network()), tmp_path / "m.pt2")
    job = f'model = "m.pt2"\ntarget = "{target_or_skip("cortex-m-int8")}"\ncpu = "cortex-m4"\n'
    budget = "budget = { max-sram-bytes = 1, max-flash-bytes = 1, max-instructions = 1 }"
    (tmp_path / "lowerdeck.toml").write_text(f'[jobs.a]\n{job}calibration = "example"\n{budget}')
    status, out, _ = cli("build", "-c", tmp_path / "lowerdeck.toml")
    assert status == 1
    assert all(
        re.search(rf"{x} is [\d,]{{3,}}", out)
        for x in ("sram_bytes", "flash_bytes", "instructions")
    )
